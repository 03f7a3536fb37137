"""Where a job publishes values: a file, a logger's folder, its output, or `distlab.record`."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from distlab.scenario.model.parts import Part, Regex

SOURCE_OPTIONS: dict[str, tuple[str, ...]] = {
    "json": ("key", "step", "where"),
    "csv": ("key", "step", "where"),
    "tensorboard": ("key",),
    "aim": ("key", "context"),
    "wandb": ("key", "step"),
    "tune": ("key", "step", "where"),
    "output": (),
    "recorded": (),
}
"""The kinds of source, each with the keys that only some kinds take."""


def number_as_text(value: object) -> object:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


Name = Annotated[str, Field(min_length=1), BeforeValidator(number_as_text)]


class Source(Part):
    """Where values are read. It has exactly one of the keys from `json` to `recorded`."""

    json_file: Name | None = Field(None, alias="json")
    csv: Name | None = None
    tensorboard: Name | None = None
    aim: Name | None = None
    wandb: Name | None = None
    tune: Name | None = None
    output: Regex | None = None
    recorded: Name | None = None
    key: Name | None = None
    step: Name | None = None
    """The key or column that holds the step."""
    where: dict[str, Any] | None = None
    """Keeps the rows or trials that have these values."""
    context: dict[str, Any] | None = None
    rank: int | None = Field(None, ge=0)
    """None means rank 0, or every rank where a check reads each."""
    job: str | None = None
    at: Literal["last"] | None = None
    skip_nan: bool = False

    @model_validator(mode="after")
    def _check(self) -> Source:
        kinds = [kind for kind in SOURCE_OPTIONS if self._target_of(kind) is not None]
        if len(kinds) != 1:
            found = f"; this has {' and '.join(kinds)}" if kinds else ""
            raise ValueError(f"a source needs exactly one of {', '.join(SOURCE_OPTIONS)}{found}")
        if not self.target.strip():
            raise ValueError(f"`{self.kind}` cannot be blank")
        for option in ("key", "step", "where", "context"):
            if getattr(self, option) is not None and option not in SOURCE_OPTIONS[self.kind]:
                takers = ", ".join(kind for kind, options in SOURCE_OPTIONS.items() if option in options)
                raise ValueError(f"`{option}` does not apply to `{self.kind}`, only to {takers}")
        if self.key is None and self.kind in ("csv", "tensorboard", "aim", "wandb"):
            raise ValueError(f"`{self.kind}` needs `key`, the name of the metric")
        if self.output is not None:
            pattern = re.compile(self.output)
            unnamed = pattern.groups - ("step" in pattern.groupindex)
            if "value" not in pattern.groupindex and unnamed != 1:
                raise ValueError(
                    "`output` needs one group around the number, as in 'loss (\\S+)', "
                    "or groups named `value` and `step`"
                )
        return self

    def _target_of(self, kind: str) -> str | None:
        target: str | None = getattr(self, "json_file" if kind == "json" else kind)
        return target

    @property
    def kind(self) -> str:
        return next(kind for kind in SOURCE_OPTIONS if self._target_of(kind) is not None)

    @property
    def target(self) -> str:
        """The path, the regular expression or the recorded name."""
        return self._target_of(self.kind) or ""

    def path_for(self, rank: int) -> str:
        return re.sub(r"\{rank(?::(0?\d{1,2})d?)?\}", lambda m: format(rank, m[1] or ""), self.target)

    @property
    def is_file(self) -> bool:
        return self.kind not in ("output", "recorded")

    @property
    def identity(self) -> str:
        """What `Reading.source` holds. Stored runs rely on its spelling."""
        options = {name: getattr(self, name) for name in SOURCE_OPTIONS[self.kind]}
        given = {name: value for name, value in options.items() if value is not None}
        return json.dumps({self.kind: self.target, **given}, sort_keys=True, default=str)

    def describe(self, rank: int | None = None) -> str:
        if self.kind == "output":
            return f"the output matching '{self.target}'"
        if self.kind == "recorded":
            return f"the recorded {self.target}"
        terms = {**(self.where or {}), **(self.context or {})}
        narrowed = f" ({', '.join(f'{name}={value}' for name, value in terms.items())})" if terms else ""
        subject = self.key or ("the trials" if self.kind == "tune" else "the value")
        return f"{subject}{narrowed} in {self.target if rank is None else self.path_for(rank)}"
