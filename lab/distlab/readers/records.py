"""Finding a key in nested records, for every format that holds them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from distlab.readers.base import Query, Sample, Unreadable, missing_key, sample
from distlab.readers.blanks import Row, blanks_among
from distlab.readers.text import as_number

_ABSENT = object()
_INDEX = re.compile(r"\[?(-?\d+)\]?(?:[./]|(?=\[)|$)")


class _Found(NamedTuple):
    value: Any
    scopes: tuple[dict[str, Any], ...]
    """The objects around the value, innermost first."""
    in_row: bool


def _find(node: Any, key: str, scopes: tuple[dict[str, Any], ...], in_row: bool) -> Iterator[_Found]:
    """A name may itself hold dots and slashes, so each split is tried, longest name first."""
    if not key:
        yield _Found(node, scopes, in_row)
    elif isinstance(node, list):
        if index := _INDEX.match(key):
            if -len(node) <= int(index[1]) < len(node):
                yield from _find(node[int(index[1])], key[index.end() :], scopes, in_row)
        else:
            for row in node:
                yield from _find(row, key, scopes, True)
    elif isinstance(node, dict):
        for cut in range(len(key), 0, -1):
            if key[cut : cut + 1] in "./[" and key[:cut] in node:
                rest = key[cut:] if key[cut : cut + 1] == "[" else key[cut + 1 :]
                if found := list(_find(node[key[:cut]], rest, (node, *scopes), in_row)):
                    yield from found
                    return


def _look_up(scopes: tuple[dict[str, Any], ...], key: str) -> Any:
    return next((found.value for scope in scopes for found in _find(scope, key, (), False)), _ABSENT)


def all_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield from all_keys(value, f"{prefix}.{name}" if prefix else str(name))
    elif isinstance(node, list) and any(isinstance(each, dict) for each in node):
        for each in node[:500] + node[500:][-500:]:
            yield from all_keys(each, prefix)
    elif prefix:
        yield prefix


def has_key(node: Any, key: str) -> bool:
    return any(True for _ in _find(node, key, (), False))


class Spelling(str):
    """A text in a `where`, which notes the values that differ from it only in case or spaces."""

    near_misses: set[str]
    is_lenient: bool

    def admits(self, value: str) -> bool:
        is_near = value != self and "".join(value.casefold().split()) == "".join(self.casefold().split())
        if is_near:
            self.near_misses.add(value)
        return value == self or (is_near and self.is_lenient)


def with_spellings(terms: Any, near_misses: set[str], is_lenient: bool) -> Any:
    """A `where` whose texts are Spellings."""
    if isinstance(terms, dict):
        return {name: with_spellings(each, near_misses, is_lenient) for name, each in terms.items()}
    if isinstance(terms, list):
        return [with_spellings(each, near_misses, is_lenient) for each in terms]
    if isinstance(terms, str):
        terms = Spelling(terms)
        terms.near_misses, terms.is_lenient = near_misses, is_lenient
    return terms


def is_wanted(value: Any, wanted: Any) -> bool:
    """Whether a field passes a `where` term. A list offers a choice, and "1" in a table is 1."""
    if isinstance(wanted, list) and not isinstance(value, list):
        return any(is_wanted(value, each) for each in wanted)
    if isinstance(value, str) and isinstance(wanted, Spelling):
        return wanted.admits(value)
    if isinstance(value, str) == isinstance(wanted, str):
        return bool(value == wanted)
    try:
        return float(value) == float(wanted)
    except (TypeError, ValueError):
        return str(value).lower() == str(wanted).lower()


def passes(scopes: tuple[dict[str, Any], ...], where: dict[str, Any] | None) -> bool:
    return all(is_wanted(_look_up(scopes, key), wanted) for key, wanted in (where or {}).items())


def samples_in(document: Any, query: Query, name: str, default_step: str = "step") -> Iterator[Sample]:
    """The values at the query's key. Raises Unreadable if the key is nowhere or holds no number."""
    rows = document if isinstance(document, list) and not query.key else None
    found = [_Found(rows, (), False)] if rows else list(_find(document, query.key or "", (), False))
    if not found:
        raise missing_key(name, query.key or "", all_keys(document))
    for field in filter(None, (query.step, *(query.where or ()))):
        if all(_look_up(each.scopes, field) is _ABSENT for each in found):
            raise missing_key(name, field, all_keys(document))
    place = f"{query.key or 'the value'} in {name}"
    found = [each for each in found if passes(each.scopes, query.where)]
    if any(each.value is None and each.in_row for each in found):
        yield from blanks_among(
            [_as_row(n, each, query.step or default_step) for n, each in enumerate(found, 1)], place
        )
    for value, scopes, in_row in found:
        if value is None and in_row:
            continue
        step = _look_up(scopes, query.step or default_step)
        if isinstance(value, list):
            paired = isinstance(step, list) and len(step) == len(value)
            if query.step and isinstance(step, list) and not paired:
                raise Unreadable("cut-short", f"{place} has {len(value)} values for {len(step)} steps")
            steps = step if paired else [step if in_row else None] * len(value)
            for each, its_step in zip(value, steps, strict=True):
                yield sample(as_number(each, place), _as_step(its_step, query, name), name)
        else:
            # A lone value beside a "step" key is a summary, unless the scenario names that key.
            its_step = step if in_row or query.step else None
            yield sample(as_number(value, place), _as_step(its_step, query, name), name)


def _as_row(number: int, found: _Found, step_key: str) -> Row:
    filled = (name for scope in found.scopes[:1] for name, value in scope.items() if value is not None)
    step = _look_up(found.scopes, step_key)
    return Row(
        f"row {number}", found.value is not None, frozenset(filled), step if type(step) in (int, float) else None
    )


def _as_step(value: Any, query: Query, name: str) -> float | None:
    if value is _ABSENT or value is None:
        return None
    try:
        step = as_number(value, f"the step, {query.step}, in {name}")
    except Unreadable:
        if query.step:
            raise
        return None
    return step if math.isfinite(step) else None
