"""Reads YAML into plain values, remembering each one's line.

It builds on the parser's events, so that a limit stops it early and numbers keep their spelling.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.text import UNREADABLE, without_layout_tabs
from distlab.scenario.model import limits
from distlab.scenario.model.problems import Keys, Origins, brief
from distlab.scenario.model.scalars import as_text, meaning

_CURLY_QUOTE = re.compile(r"(?:^|[\s=])([\u2018\u2019\u201c\u201d\u201e])")
_HINTS = {
    "mapping values are not allowed": "check the indentation, and quote a value that holds ': '",
    "unknown escape character": "put a regular expression in single quotes",
    "while scanning an alias": "quote a value that starts with *",
    "that cannot start any token": "quote a value that starts with this character",
    "while parsing a block": "check the indentation and the quotes",
    "while parsing a flow": "close the bracket, and quote a value that holds , [ ] { or }",
}


@dataclass
class _Node:
    content: str | list[_Node] | dict[str, _Node]
    line: int
    quoted: bool = False
    values: int = 1
    characters: int = 0


class _Unreadable(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_document(text: str, file: str) -> tuple[Any, Origins]:
    origins = Origins(file)
    try:
        return _value(_parse(text), (), origins, file), origins
    except _Unreadable as error:
        raise ScenarioError(f"{file}:{error.line}: {error}") from None


def read_untyped_documents(text: str, file: str) -> list[tuple[Any, Origins]]:
    """Every document that is not empty. Its scalars are text, or None."""
    try:
        documents = [(node, Origins(file)) for node in _parse_all(text)]
        return [(_value(node, (), origins, file, as_text), origins) for node, origins in documents]
    except _Unreadable as error:
        raise ScenarioError(f"{file}:{error.line}: {error}") from None


def read_value(text: str, keys: Keys, option: str) -> Any:
    """The value of an option that is written in YAML, as it would be read at `keys` in a file."""
    if len(text) > limits.FILE_BYTES:
        raise ScenarioError(f"{option}: longer than the limit of {limits.FILE_BYTES // 1024} KiB")
    try:
        return _value(_parse(text), keys, Origins(), option)
    except _Unreadable as error:
        raise ScenarioError(f"{option}: {brief(text)}: {error}") from None


def _parse(text: str) -> _Node:
    first, *others = _parse_all(text) or [_Node("", 1)]
    if others:
        raise _Unreadable(others[0].line, "a second document starts here; a file holds one scenario")
    return first


def _parse_all(text: str) -> list[_Node]:
    try:
        return _Composer(text).documents()
    except _Unreadable:
        spaced = without_layout_tabs(text)
        if spaced == text:
            raise
    return _Composer(spaced).documents()


class _Composer:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, _Node] = {}
        self._aliased_values = self._aliased_characters = 0

    def documents(self) -> list[_Node]:
        found: list[_Node] = []
        try:
            for event in self._events:
                if isinstance(event, events.DocumentStartEvent):
                    node = self._node(next(self._events), 0)
                    found += [node] if node.content or node.quoted else []
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            raise _Unreadable(line, f"holds the control character U+{error.character:04X}") from None
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            # The parser asserts on an unknown %YAML version, and lets an impossible escape through.
            raise _Unreadable(1, f"not valid YAML: {error}") from None
        return found

    def _syntax_error(self, error: MarkedYAMLError) -> _Unreadable:
        is_unclosed = error.context_mark and re.search("flow|quoted scalar|simple key", error.context or "")
        mark = error.context_mark if is_unclosed else error.problem_mark or error.context_mark
        lines = self._text.split("\n")
        line = min(mark.line if mark else 0, len(lines) - 1)
        said = ", ".join(part for part in (error.context, error.problem) if part)
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in said), "")
        if "\t" in lines[line]:
            hint = "; this line holds a tab, where YAML needs spaces"
        elif _CURLY_QUOTE.search(lines[line]):
            hint = "; this line holds curly quotes, where YAML needs straight ones"
        return _Unreadable(line + 1, f"not valid YAML: {said}{hint}")

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        _check_depth(depth, line)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, line)
        tag = str(event.tag or "").replace("tag:yaml.org,2002:", "!!")
        if tag not in ("", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"):
            raise _Unreadable(line, f"the tag {brief(tag)} is not supported; quote a value that starts with !")
        if isinstance(event, events.ScalarEvent):
            if UNREADABLE in event.value and UNREADABLE in self._text:
                raise _Unreadable(line, "holds bytes that are not UTF-8; save the file as UTF-8")
            node = _Node(event.value, line, bool(event.style) or tag == "!!str", 1, len(event.value))
        else:
            children: list[_Node] = []
            while not isinstance(child := next(self._events), events.CollectionEndEvent):
                if event.flow_style and isinstance(event, events.MappingStartEvent) and len(children) % 2:
                    self._require_colon(children[-1], child)
                children.append(self._node(child, depth + 1))
            node = _Node(children if isinstance(event, events.SequenceStartEvent) else _pair(children), line)
            node.values += sum(child.values for child in children)
            node.characters = sum(child.characters for child in children)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _require_colon(self, key: _Node, value: Any) -> None:
        """YAML reads `{A: 0,1}` and `{A:1}` as having a key with no value, which nobody means."""
        is_empty = isinstance(value, events.ScalarEvent) and not (value.value or value.style or value.tag)
        if is_empty and self._text[value.start_mark.index - 1] != ":":
            advice = "put a space after each colon, and quote a value that holds a comma"
            raise _Unreadable(key.line, f"{brief(key.content)} is not `key: value`; {advice}")

    def _alias(self, name: str, line: int) -> _Node:
        if name not in self._anchors:
            raise _Unreadable(line, f"no anchor {brief(name)} ends before this alias; quote a value that starts with *")
        node = self._anchors[name]
        self._aliased_values += node.values
        self._aliased_characters += node.characters
        if self._aliased_values > limits.ALIASED_VALUES or self._aliased_characters > limits.ALIASED_CHARACTERS:
            limit = f"{limits.ALIASED_VALUES} values or {limits.ALIASED_CHARACTERS} characters"
            raise _Unreadable(line, f"aliases expand past the limit of {limit}")
        return node


def _check_depth(depth: int, line: int) -> None:
    if depth > limits.NESTING:
        raise _Unreadable(line, f"nested deeper than the limit of {limits.NESTING} levels")


def _pair(children: list[_Node]) -> dict[str, _Node]:
    own: dict[str, _Node] = {}
    merged: dict[str, _Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.content, str):
            raise _Unreadable(key.line, "a key must be text; quote a value that starts with { or [")
        if key.content == "<<" and not key.quoted:
            for source in value.content if isinstance(value.content, list) else [value]:
                if not isinstance(source.content, dict):
                    raise _Unreadable(key.line, "<< merges only maps")
                merged = source.content | merged
        elif key.content in own:
            first = own[key.content].line
            raise _Unreadable(key.line, f"duplicate key {brief(key.content)}, first given on line {first}")
        else:
            _refuse_curly_quotes(key)
            own[key.content] = _Node(value.content, key.line, value.quoted)
    return merged | own


def _refuse_curly_quotes(node: _Node) -> None:
    if isinstance(node.content, str) and not node.quoted and (curly := _CURLY_QUOTE.search(node.content)):
        advice = "use straight quotes, or put the whole value in straight quotes to keep it"
        raise _Unreadable(node.line, f"{curly[1]} is a curly quote; {advice}")


def _value(node: _Node, keys: Keys, origins: Origins, file: str, read: Callable[[str, Keys], object] = meaning) -> Any:
    _check_depth(len(keys), node.line)
    origins.note(keys, f"{file}:{node.line}")
    if isinstance(node.content, dict):
        return {key: _value(child, (*keys, key), origins, file, read) for key, child in node.content.items()}
    if isinstance(node.content, list):
        return [_value(child, (*keys, index), origins, file, read) for index, child in enumerate(node.content)]
    if keys[-1:] != ("reason",):
        _refuse_curly_quotes(node)
    return node.content if node.quoted else read(node.content, keys)
