"""The manual builds as a site, and its links lead somewhere."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support.manual import CHECKOUT, DOCS


def build(configuration, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", configuration, "-d", site]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.needs()
def test_the_site_builds_can_be_searched_and_loads_nothing_from_outside(tmp_path):
    done = build(CHECKOUT / "mkdocs.yml", tmp_path)
    assert done.returncode == 0, done.stdout
    assert len(list(tmp_path.rglob("*.html"))) > len(list(DOCS.rglob("*.md")))
    indexed = {each["location"] for each in json.loads((tmp_path / "search/search_index.json").read_text())["docs"]}
    assert "reference/findings.html#write-conflict" in indexed
    for file in tmp_path.rglob("*.html"):
        assert not re.search(r"""<(script|link|img|iframe)\b[^>]*(src|href)=["'](\w+:)?//""", file.read_text()), file
    for file in tmp_path.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )["']?(\w+:)?//""", file.read_text()), file


@pytest.mark.needs()
@pytest.mark.parametrize(
    ("target", "is_sound"),
    [("#title", True), ("../mkdocs.yml", True), ("gone.md", False), ("index.md#gone", False), ("../gone", False)],
)
def test_a_broken_link_fails_the_build(tmp_path, target, is_sound):
    """With the real settings, and one page."""
    settings = (CHECKOUT / "mkdocs.yml").read_text().partition("\nnav:")[0]
    (tmp_path / "mkdocs.yml").write_text(settings)
    shutil.copytree(CHECKOUT / "tests/manual", tmp_path / "tests/manual")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text(f"# Title\n\n[a link]({target})\n")
    done = build(tmp_path / "mkdocs.yml", tmp_path / "site")
    assert (done.returncode == 0) == is_sound, done.stdout
    assert is_sound or "gone" in done.stdout


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_of_the_pages_outside_the_site_lead_somewhere(name):
    links = re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", (CHECKOUT / name).read_text("utf-8"))
    assert links
    for path, anchor in links:
        assert (CHECKOUT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (CHECKOUT / path).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], anchor


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.*)"', (CHECKOUT / "pyproject.toml").read_text(), re.M)[1]
    assert re.search(r"^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == version
