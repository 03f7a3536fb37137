"""The settings of `evaluation`."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from distlab.scenario.model.parts import Part, Text


class Experiment(Part):
    """What the probe changes in one of the check's own runs."""

    draw: int
    """Which fixed weights the models get."""
    disturbs: Literal["", "evaluation", "training", "other-ranks"] = ""
    noise: int = 0
    evaluations: list[int] = Field(default_factory=list)
    cut_sizes: list[int] = Field(default_factory=list)
    """Passes over datasets of these sizes end after `cut_after` batches."""
    cut_after: int = 0


class EvaluationSettings(Part):
    results: list[Text] = Field(default_factory=list)
    """The names of the results to compare. By default the check finds them."""
    ignore: list[Text] = Field(default_factory=list)
    """The names of values that may depend on the number of ranks."""
    experiment: SkipJsonSchema[Experiment | None] = None

    def wants(self, name: str) -> bool:
        is_ignored = any(is_named(name, each) for each in self.ignore)
        return not is_ignored and (not self.results or any(is_named(name, each) for each in self.results))


def is_named(name: str, pattern: str) -> bool:
    """By the whole name, or by its last words or keys."""
    name, pattern = name.lower(), pattern.lower().strip()
    endings = [name, *(name[found.end() :] for found in re.finditer(r"[ ./]", name))]
    return any(each == pattern or fnmatchcase(each, pattern) for each in endings)
