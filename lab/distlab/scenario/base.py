"""The base class and the value types that all parts of a scenario share."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"


class Part(BaseModel):
    """A frozen piece of a scenario, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, defer_build=True)


def _parse_duration(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(f"(?:{_DURATION_PART})+", value.strip()):
        return sum(float(n) * _SECONDS_PER_UNIT[unit] for n, unit in re.findall(_DURATION_PART, value))
    return value


def _require_regex(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return value


Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(ge=0, allow_inf_nan=False)]
Regex = Annotated[str, AfterValidator(_require_regex)]
Port = Annotated[int, Field(ge=1, le=65535)]
PortRange = Port | str
"""A port, or an inclusive range such as "10002-19999"."""


def port_bounds(entry: int | str) -> tuple[int, int]:
    """The lowest and the highest port of a port or a range."""
    low, _, high = str(entry).partition("-")
    return int(low), int(high or low)


def has_port(entries: list[int | str], port: int) -> bool:
    return any(low <= port <= high for low, high in map(port_bounds, entries))
