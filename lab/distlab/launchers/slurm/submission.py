"""What one call of `sbatch` asks for."""

from __future__ import annotations

import itertools
import re
import time
from dataclasses import dataclass, field

from distlab.launchers.base import PreemptionPolicy
from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag
from distlab.launchers.slurm.script import BatchScript
from distlab.launchers.slurm.shape import Shape
from distlab.scenario.model.faults import read_signal
from distlab.scenario.model.problems import Problem, brief

_MAX_ELEMENTS = 10_000
_DEFAULT_WARNING_S = 60
_KINDS_OF_DEPENDENCY = ("after", "afterany", "afterok", "afternotok", "aftercorr")


@dataclass(frozen=True)
class Array:
    indexes: list[int]
    step: int
    at_once: int

    @classmethod
    def parse(cls, text: str) -> Array:
        ranges, _, limit = text.partition("%")
        indexes: set[int] = set()
        for each in ranges.split(","):
            span, _, step = each.partition(":")
            first, _, last = span.partition("-")
            numbers = range(int(first), int(last or first) + 1, int(step or 1))
            if not numbers or len(indexes) + len(numbers) > _MAX_ELEMENTS:
                raise BadFlag(f"Invalid job array specification: {each} must count upwards, to {_MAX_ELEMENTS} jobs")
            indexes.update(numbers)
        ordered = sorted(indexes)
        gaps = {later - earlier for earlier, later in itertools.pairwise(ordered)}
        return cls(ordered, gaps.pop() if len(gaps) == 1 else 1, int(limit or 0) or len(ordered))


@dataclass(frozen=True)
class Dependency:
    kind: str
    job: str
    """Empty for `singleton`."""


@dataclass(eq=False)
class Submission:
    script: BatchScript | None
    """None if the job is one step, as under the slurm launcher."""
    flags: Flags
    shape: Shape
    ranks: list[int]
    """How many are expected on each node."""
    folder: str
    """Where it was submitted."""
    call: Call | None = None
    """None if the scenario's command is this job."""
    is_resized: bool = False
    id: int = 0
    time: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        """Raises BadFlag for what Slurm refuses."""
        self.array = Array.parse(self.flags["array"]) if "array" in self.flags else None
        # The jobs that the scenario's own script waits for are on the real cluster.
        given = self.flags.get("dependency", "") if self.call else ""
        self.needs_every_dependency = "?" not in given
        self.dependencies = [each for part in re.split("[,?]", given) if part for each in _dependencies(part)]

    @property
    def name(self) -> str:
        return self.flags.get("job-name") or (self.script.path.name if self.script else "")

    @property
    def may_requeue(self) -> bool:
        return self.flags.get("requeue") != "no"

    def preemption_policy(self) -> PreemptionPolicy:
        """Raises BadFlag for a signal that the lab cannot send."""
        if "signal" not in self.flags:
            return PreemptionPolicy(requeues=self.may_requeue)
        target, _, rest = self.flags["signal"].rpartition(":")
        name, _, seconds = rest.partition("@")
        try:
            name = read_signal(name)
        except Problem as problem:
            raise BadFlag(f"--signal: {problem.message}") from None
        return PreemptionPolicy(name, float(seconds or _DEFAULT_WARNING_S), "B" in target.upper(), self.may_requeue)


def _dependencies(text: str) -> list[Dependency]:
    kind, *jobs = ["afterany", text] if text[0].isdecimal() else text.split(":")
    if kind == "singleton" and not jobs:
        return [Dependency(kind, "")]
    if "+" in text or kind == "afterburstbuffer":
        raise UnsupportedFlag(f"`sbatch --dependency={brief(text)[1:-1]}`")
    if kind not in _KINDS_OF_DEPENDENCY or not jobs or not all(re.fullmatch(r"\d+(_(\d+|\*))?", each) for each in jobs):
        raise BadFlag(f"Batch job submission failed: Job dependency problem: {brief(text)}")
    return [Dependency(kind, each.removesuffix("_*")) for each in jobs]
