"""The base class and the value types that all parts of a scenario share."""

from __future__ import annotations

import re
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from distlab.scenario.model.problems import Problem, brief, unknown

STORED = {"is_stored": True}
"""As the context of a validation: this is a run folder's scenario, whose checks need not be installed here."""
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"


class Part(BaseModel):
    """A frozen piece of a scenario, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, given: Any) -> Any:
        """A key with no value takes its default, and one item stands for a list of it."""
        if not isinstance(given, dict):
            return given
        keys = _keys_of(cls)
        read = {}
        for name, value in given.items():
            if name not in keys:
                public = [field.alias or known for known, field in cls.model_fields.items()]
                raise Problem(unknown("key", name, public), name)
            key = keys[name]
            if value is None and not key.takes_none:
                continue
            if isinstance(value, bool) and key.refuses_booleans:
                raise Problem(f"cannot be {str(value).lower()}", name)
            read[name] = [value] if key.is_list and isinstance(value, str | int | dict) else value
        return read

    def _require_one_of(self, *names: str) -> None:
        given = [name for name in names if getattr(self, name.replace("-", "_")) is not None]
        if len(given) != 1:
            found = f"has {' and '.join(given)}" if given else "has none"
            raise Problem(f"needs exactly one of {', '.join(names[:-1])} or {names[-1]}, but {found}")


class _Key(NamedTuple):
    is_list: bool
    takes_none: bool
    refuses_booleans: bool


@cache
def _keys_of(model: type[BaseModel]) -> dict[str, _Key]:
    keys = {}
    for name, field in model.model_fields.items():
        forms = _forms_of(field.annotation)
        keys[name] = keys[field.alias or name] = _Key(
            is_list=forms - {NoneType} == {list},
            takes_none=bool(forms & {NoneType, Any, object}),
            refuses_booleans=bool(forms & {int, float}) and bool not in forms,
        )
    return keys


def _forms_of(annotation: Any) -> set[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _forms_of(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return {form for choice in get_args(annotation) for form in _forms_of(choice)}
    return {origin or annotation}


def is_on(value: object) -> bool:
    """Whether a value that is not validated yet will be read as true."""
    return str(value).lower() in ("true", "yes", "on", "y", "t", "1")


def _parse_duration(value: object) -> object:
    if not isinstance(value, str) or re.fullmatch(_NUMBER, value.strip()):
        return value
    text = value.strip().lower()
    if not re.fullmatch(f"-?(?:{_DURATION_PART})+", text):
        raise ValueError(f"expected seconds, or a duration such as 90s, 5m or 1h30m, not {brief(value)}")
    parts = re.findall(_DURATION_PART, text)
    seconds = sum(float(n) * _SECONDS_PER_UNIT[unit if unit == "ms" else unit[0]] for n, unit in parts)
    return -seconds if text.startswith("-") else seconds


def _require_regex(value: str, info: ValidationInfo) -> str:
    if not value.strip() and info.context != STORED:
        raise ValueError("cannot be empty or blank, since nearly any line would match")
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return value


def _require_text(value: str) -> str:
    if not value.strip() or "\0" in value:
        raise ValueError("cannot hold a NUL character" if value.strip() else "cannot be empty")
    return value


def _parse_ports(value: object) -> int | str:
    bounds = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[-\u2013]\s*([0-9]{1,9})\s*)?", str(value))
    if not bounds:
        raise ValueError(f"expected a port, or a range such as 10002-19999, not {brief(value)}")
    low, high = int(bounds[1]), int(bounds[2] or bounds[1])
    if not 1 <= low <= high <= 65535:
        raise ValueError(f"ports go from 1 to 65535 and a range from low to high, unlike {brief(value)}")
    return f"{low}-{high}" if bounds[2] else low


_DURATION_SCHEMA = {"type": ["number", "string"], "pattern": f"^-?({_NUMBER}|({_DURATION_PART})+)$"}
_PORTS_SCHEMA = {
    "type": ["integer", "string"],
    "minimum": 1,
    "maximum": 65535,
    "pattern": r"^\d+( *- *\d+)?$",
}

SignedSeconds = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(_parse_duration), WithJsonSchema(_DURATION_SCHEMA)
]
Seconds = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(_parse_duration),
    WithJsonSchema(_DURATION_SCHEMA | {"minimum": 0}),
]
Text = Annotated[str, AfterValidator(_require_text)]
"""A path or a name: not blank, and fit to pass to the system."""
Regex = Annotated[str, AfterValidator(_require_regex)]
Port = Annotated[int, Field(ge=1, le=65535)]
PortRange = Annotated[int | str, BeforeValidator(_parse_ports), WithJsonSchema(_PORTS_SCHEMA)]
"""A port, or an inclusive range such as "10002-19999"."""


def port_bounds(entry: int | str) -> tuple[int, int]:
    """The lowest and the highest port of a port or a range."""
    low, _, high = str(entry).partition("-")
    return int(low), int(high or low)


def has_port(entries: list[int | str], port: int) -> bool:
    return any(low <= port <= high for low, high in map(port_bounds, entries))
