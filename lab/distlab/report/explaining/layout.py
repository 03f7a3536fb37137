"""Lays the texts out for a terminal or a pipe. It knows only the Markdown that they use."""

from __future__ import annotations

import re
import textwrap

from rich.text import Text

from distlab.report.text import for_log

_WIDEST_PROSE, _NARROWEST_PROSE = 100, 20
_DIFF_STYLES = {"-": "red", "+": "green"}
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A character that `for_log` never leaves in a line, to keep the words of a command together.
_UNBREAKABLE_SPACE = "\x00"


def heading(title: str) -> Text:
    return Text(for_log(title), style="bold")


def from_markdown(markdown: str, width: int | None) -> list[Text]:
    width = min(width or _WIDEST_PROSE, _WIDEST_PROSE)
    blocks, position = [], 0
    for code in _CODE_BLOCK.finditer(markdown):
        blocks += [*_prose(markdown[position : code.start()], width), _code(code[1], code[2])]
        position = code.end()
    blocks += _prose(markdown[position:], width)
    return [line for block in blocks for line in (Text(), *block)][1:]


def rows(pairs: list[tuple[str, str]], name_width: int, width: int | None) -> list[Text]:
    """In a pipe each pair stays on one line, for grep."""
    lines: list[Text] = []
    for name, text in pairs:
        start = for_log(f"  {name:{name_width}}  ")
        wrapped = _wrap(text, start, width) if width and text else [f"{start}{for_log(text)}".rstrip()]
        lines += map(Text, wrapped)
    return lines


def _code(language: str, source: str) -> list[Text]:
    """Never wrapped, so that it can be copied."""
    styles = _DIFF_STYLES if language == "diff" else {}
    return [Text(f"    {for_log(line)}".rstrip(), style=styles.get(line[:1], "")) for line in source.splitlines()]


def _prose(markdown: str, width: int) -> list[list[Text]]:
    blocks = []
    for paragraph in filter(None, map(str.strip, re.split(r"\n\s*\n", markdown))):
        if title := re.fullmatch(r"#+ (.*)", paragraph):
            blocks.append([heading(title[1])])
        elif paragraph.startswith("- "):
            items = re.split(r"^- ", paragraph, flags=re.MULTILINE)[1:]
            blocks.append([Text(line) for item in items for line in _wrap(item, "  - ", width)])
        else:
            blocks.append([Text(line) for line in _wrap(paragraph, "", width)])
    return blocks


def _wrap(text: str, start: str, width: int) -> list[str]:
    text = for_log(" ".join(text.split()))
    text = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", _UNBREAKABLE_SPACE), text)
    lines = textwrap.wrap(
        text,
        max(width, len(start) + _NARROWEST_PROSE),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_UNBREAKABLE_SPACE, " ") for line in lines]
