"""`make reference`: rewrites the parts of the manual that are generated from the code."""

from support.manual import DOCS

from manual.generated import regenerated

for page in sorted(DOCS.rglob("*.md")):
    text = page.read_text("utf-8")
    if (new := regenerated(text)) != text:
        page.write_text(new, "utf-8")
        print(f"rewrote {page.relative_to(DOCS.parent)}")
