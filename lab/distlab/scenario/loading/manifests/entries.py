"""A place in a manifest, whose value is read as the type that the API gives it or refused with its line."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from distlab.base.errors import ScenarioError
from distlab.scenario.model.problems import Keys, Origins, Problem, brief, dotted, unknown

_QUANTITY = re.compile(
    r"\+?([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?"
)
_UNITS = {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)} | {
    unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)
}
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# So alike that it is a slip, and not a field of a newer release.
_MISSPELLING = 0.85


@dataclass(frozen=True)
class Entry:
    """Every scalar is text until it is asked for as something else. One that is absent has the value None."""

    value: Any
    keys: Keys
    origins: Origins

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __getitem__(self, key: str) -> Entry:
        return Entry(self._map().get(key), (*self.keys, key), self.origins)

    def __contains__(self, key: str) -> bool:
        return key in self._map()

    def __iter__(self) -> Iterator[Entry]:
        if not isinstance(self.value, list | None):
            self._expect("a list")
        return (Entry(item, (*self.keys, at), self.origins) for at, item in enumerate(self.value or []))

    def _map(self) -> dict[str, Any]:
        if not isinstance(self.value, dict | None):
            self._expect("a map of keys and values")
        return self.value or {}

    def items(self) -> list[tuple[str, Entry]]:
        return [(key, self[key]) for key in self._map()]

    @property
    def place(self) -> str:
        return self.origins.place_of(self.keys)

    def refuse(self, message: str) -> NoReturn:
        raise ScenarioError(self.origins.explain(Problem(message, *self.keys)))

    def _expect(self, wanted: str) -> NoReturn:
        # A map or a list is not quoted, as it may hold a secret.
        collections: dict[type, str] = {dict: "a map", list: "a list"}
        found = collections.get(type(self.value)) or brief(self.value)
        is_placeholder = isinstance(self.value, str) and re.search(r"\$|\{\{|<.*>", self.value)
        self.refuse(f"expected {wanted}, not {found}{'; fill the template in first' if is_placeholder else ''}")

    def required(self) -> Entry:
        if not self or (isinstance(self.value, str) and not self.value.strip()):
            self.refuse("is required")
        return self

    def text(self, default: str = "") -> str:
        if not isinstance(self.value, str | None):
            self._expect("text")
        if self.value and "\0" in self.value:
            self.refuse("cannot hold a NUL character")
        return self.value or default

    def texts(self) -> list[str]:
        return [each.text() for each in self]

    def text_map(self) -> dict[str, str]:
        return {key: each.text() for key, each in self.items()}

    def host_name(self) -> str:
        if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", name := self.required().text()):
            self._expect("a name of up to 63 small letters, digits, - and .")
        return name

    def path(self) -> str:
        return "/" + "/".join(part for part in self.required().text().split("/") if part not in ("", ".", ".."))

    def choice(self, choices: Collection[str], default: str) -> str:
        if (chosen := self.text(default)) not in choices:
            self.refuse(unknown("value", chosen, choices))
        return chosen

    def count_if_given(self, most: int = 2**63) -> int | None:
        if self.value is None:
            return None
        if not (isinstance(self.value, str) and re.fullmatch(r"\+?[0-9]{1,19}", self.value.strip())):
            self._expect("a whole number")
        if (count := int(self.value)) > most:
            self.refuse(f"{count} is past the limit of {most}")
        return count

    def count(self, default: int, most: int = 2**63) -> int:
        return default if (given := self.count_if_given(most)) is None else given

    def is_on(self, default: bool = False) -> bool:
        if self and self.text().lower() not in _SWITCHES:
            self._expect("true or false")
        return _SWITCHES.get(self.text().lower(), default)

    def quantity(self, divisor: Entry | None = None) -> int:
        """Rounded up, as Kubernetes does. One that is absent is 0."""
        return math.ceil(self._amount() / ((divisor._amount() if divisor else 0) or 1))

    def _amount(self) -> Decimal:
        if not (parts := _QUANTITY.fullmatch(self.text("0").strip())):
            self._expect("a quantity such as 2, 500m or 8Gi")
        return Decimal(parts[1]) * _UNITS.get(parts[2], 1) * Decimal(10) ** int(parts[3] or 0)

    def other_fields(self, known: str) -> list[Entry]:
        """The fields that are set and are not among these words. Refuses one that is a misspelling of them."""
        by_spelling = {name.lower(): name for name in known.split()}
        others = [(key, each) for key, each in self.items() if key not in by_spelling.values()]
        for key, each in others:
            if close := difflib.get_close_matches(key.lower()[:100], by_spelling, 1, _MISSPELLING):
                each.refuse(f"unknown field; did you mean {by_spelling[close[0]]!r}?")
        return [each for _, each in others if each and each.value != "false"]

    @property
    def field(self) -> str:
        return dotted(self.keys[-1:])
