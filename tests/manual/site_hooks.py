"""A MkDocs hook for links to the repository's own files, which a git host can follow and the built site cannot."""

import logging
import re
from pathlib import Path

_LINK = re.compile(r"(?<!!)\[([^\]\n]+)\]\((\.\./[^)#\s]+)\)")
_log = logging.getLogger("mkdocs.hooks.repository_links")


def on_page_markdown(markdown, page, config, files):
    """Turns each such link into text with its path as a tooltip. One that leads nowhere fails a strict build."""
    docs = Path(config.docs_dir).resolve()

    def replace(link):
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if target.is_relative_to(docs) and not target.is_dir():
            return link[0]
        if not (target.exists() and target.is_relative_to(docs.parent)):
            _log.warning("%s links to %s, which is not in the repository", page.file.src_uri, link[2])
            return link[1]
        return f'<span title="In the repository: {target.relative_to(docs.parent)}">{link[1]}</span>'

    return _LINK.sub(replace, markdown)
