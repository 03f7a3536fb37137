"""A scenario as a frozen, validated value."""

from __future__ import annotations

import json
import math
import re
import shlex
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FieldSerializationInfo,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from distlab.scenario.model import limits
from distlab.scenario.model.check_settings import dump_choices, read_choices
from distlab.scenario.model.commands import Command, VariableName, Variables, is_assignment
from distlab.scenario.model.conditions import AnyCondition, Condition, Nfs, SharedDisk
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.faults import Fault, Trigger, Until
from distlab.scenario.model.parts import STORED, Part, Port, Regex, Seconds, Text
from distlab.scenario.model.pods import Pods
from distlab.scenario.model.problems import Problem, brief, unknown
from distlab.scenario.model.registry import LAUNCHERS, installed_checks, traits_of
from distlab.scenario.model.scalars import as_read

SomeCondition = TypeVar("SomeCondition", bound=Condition)


def _require_finding_kind(kind: str, info: ValidationInfo) -> str:
    if kind not in (known := installed_checks().kinds) and info.context != STORED:
        raise Problem(unknown("kind of finding", kind, known))
    return kind


def _require_launcher(name: object) -> object:
    if not isinstance(name, str) or name not in LAUNCHERS:
        raise Problem(unknown("value", name, LAUNCHERS))
    return name


KindName = Annotated[str, AfterValidator(_require_finding_kind)]
Count = Annotated[int, Field(ge=1)]


class Cluster(Part):
    nodes: int = Field(2, ge=1)
    shared: list[Text] = Field(default_factory=list)
    private: list[Text] = Field(default_factory=list)
    mounts: list[Text] = Field(default_factory=list)
    hide: list[Text] = Field(default_factory=list)
    conditions: list[AnyCondition] = Field(default_factory=list)
    gpus: Literal["auto", "none", "simulated"] | Annotated[int, Field(ge=0)] = "auto"
    simulated_gpus: Annotated[int, Field(ge=1, le=64)] | None = None
    """The fewest that each node shows under `gpus: simulated`. By default it has one for each rank."""
    image: Text | None = None
    build: Text | None = None
    """A Dockerfile, or a folder that holds one. Absolute once loaded."""
    pods: Pods | None = None
    """What the nodes stand for, if the scenario comes from a manifest."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Cluster:
        if self.nodes > limits.NODES:
            raise Problem(f"{self.nodes} is past the limit of {limits.NODES} nodes", "nodes")
        if self.image is not None and self.build is not None:
            raise Problem("give either `image` or `build`, not both", "build")
        if self.pods and self.nodes > len(self.pods.members):
            raise Problem(f"the {self.pods.kind} has only {len(self.pods.members)} pods; add more to it", "nodes")
        return self

    @property
    def node_names(self) -> list[str]:
        return [f"node{index}" for index in range(self.nodes)]

    @property
    def shares_the_project(self) -> bool:
        """By a condition."""
        return bool(self.conditions_of(SharedDisk) or (self.conditions_of(Nfs) and not self.shared))

    def conditions_of(self, kind: type[SomeCondition]) -> list[SomeCondition]:
        return [condition for condition in self.conditions if isinstance(condition, kind)]


class Ready(Part):
    """When a server counts as up. Exactly one of the two is set."""

    port: Port | None = None
    output: Regex | None = None

    @model_validator(mode="after")
    def _is_one_sign(self) -> Ready:
        self._require_one_of("port", "output")
        return self


class Job(Part):
    command: Command
    launcher: Annotated[str, BeforeValidator(_require_launcher)] = "torchrun"
    """Once loaded this is explicit: `per-node` for a background job, `env` for a warm run."""
    options: dict[str, Any] = Field(default_factory=dict)
    ranks_per_node: Count | list[Count] = 1
    nodes: list[str] | None = None
    env: Variables = Field(default_factory=dict)
    pass_env: list[VariableName] = Field(default_factory=list)
    after: str | None = None
    background: bool = False
    ready: Ready | None = None
    until: Until | None = None
    independent: bool = False

    @field_validator("nodes")
    @classmethod
    def _are_distinct(cls, nodes: list[str] | None) -> list[str] | None:
        if nodes is not None and (not nodes or len(set(nodes)) < len(nodes)):
            raise Problem("must name at least one node and none twice; leave it out to use all")
        return nodes

    @property
    def traits(self) -> LauncherTraits:
        traits = traits_of(self.launcher)
        return traits.for_job(self) if traits.for_job else traits

    @property
    def argv(self) -> list[str]:
        words = shlex.split(self.command) if isinstance(self.command, str) else list(self.command)
        # No shell runs it, and people write `NAME=value program` as they would for one.
        return ["env", *words] if is_assignment(words[0]) else words


class Accept(Part):
    kind: KindName
    path: Text | None = None
    port: Port | None = None
    job: str | None = None
    reason: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_kind(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) else given


class Audit(Part):
    """Turns every check on, and tries the job on other clusters."""

    budget: Seconds = 600
    clusters: bool = True
    """False keeps to the cluster that the scenario describes."""
    disks: bool = True
    """False keeps to its disks, although it names no shared folder."""

    @field_validator("budget")
    @classmethod
    def _is_some_time(cls, seconds: float) -> float:
        if seconds == 0:
            raise Problem("must be more than 0")
        return seconds


class Scenario(Part):
    format: Literal[1] = 1
    project: str = "."
    """Absolute, with symlinks resolved, once loaded."""
    cluster: Cluster = Field(default_factory=Cluster)
    jobs: dict[str, Job]
    checks: dict[str, Any] = Field(default_factory=dict)
    """By name: true, false, or the check's `Settings`. One that is left out is as it is by default."""
    audit: Audit | None = None
    faults: list[Fault] = Field(default_factory=list)
    accept: list[Accept] = Field(default_factory=list)
    expect: list[KindName] | None = None
    until: Until | None = None
    """Stops every job that has no `until` of its own."""
    matrix: dict[str, list[Any]] = Field(default_factory=dict)
    warm: bool | list[str] = False
    timeout: Seconds = 600
    hang_after: Seconds = 20

    @model_validator(mode="before")
    @classmethod
    def _is_known_format(cls, given: Any) -> Any:
        """Runs first, since a newer format's keys would otherwise be reported as typing errors."""
        version = given.get("format") if isinstance(given, dict) else None
        if isinstance(version, str) and re.fullmatch(r"[0-9]{1,9}", version):
            given = given | {"format": (version := int(version))}
        if isinstance(version, int | float) and version > 1:
            raise Problem(f"this is format {version}, and this distlab reads format 1; upgrade it", "format")
        return given

    @field_validator("checks", mode="before")
    @classmethod
    def _are_known_checks(cls, given: Any, info: ValidationInfo) -> Any:
        return read_choices(given, is_stored=info.context == STORED)

    @field_serializer("checks")
    def _dump_checks(self, checks: dict[str, Any], info: FieldSerializationInfo) -> dict[str, Any]:
        return dump_choices(checks, info)

    @field_validator("audit", mode="before")
    @classmethod
    def _allow_a_switch(cls, given: Any) -> Any:
        if isinstance(given, bool | str):
            return {} if TypeAdapter(bool).validate_python(given) else None
        return given

    @field_validator("jobs")
    @classmethod
    def _are_named_safely(cls, jobs: dict[str, Job]) -> dict[str, Job]:
        if not jobs:
            raise Problem("needs at least one job")
        if len(jobs) > limits.JOBS:
            raise Problem(f"{len(jobs)} jobs are past the limit of {limits.JOBS}")
        folded: dict[str, str] = {}
        for name in jobs:
            if not re.fullmatch(r"\w[\w.-]{0,59}", name):
                rule = "up to 60 letters, digits, _, - and ., starting with neither - nor ."
                raise Problem(f"a job's name is used in file names, so it must be {rule}", name)
            if (other := folded.setdefault(name.lower(), name)) != name:
                raise Problem(f"differs from {other!r} only in case, which some disks ignore", name)
        return jobs

    @field_validator("matrix", mode="before")
    @classmethod
    def _has_distinct_cells(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        matrix = {axis: values if isinstance(values, list) else [values] for axis, values in given.items()}
        if math.prod(len(values) or 1 for values in matrix.values()) > limits.MATRIX_CELLS:
            raise Problem(f"has more cells than the limit of {limits.MATRIX_CELLS}")
        for axis, values in matrix.items():
            if not values:
                raise Problem("an axis needs at least one value", axis)
            if str(axis).partition(".")[0] in ("matrix", "format"):
                raise Problem("cannot be an axis", axis)
            values = matrix[axis] = [as_read(value, ("matrix", axis, 0)) for value in values]
            spellings = [json.dumps(value, sort_keys=True, default=str) for value in values]
            for index, spelling in enumerate(spellings):
                if spellings.index(spelling) < index:
                    raise Problem(f"{brief(values[index])} is given twice", axis, index)
        return matrix

    @field_validator("warm", mode="before")
    @classmethod
    def _allow_one_module(cls, given: Any) -> Any:
        switches = ("true", "yes", "on", "1", "false", "no", "off", "0")
        return [given] if isinstance(given, str) and given.lower() not in switches else given

    @field_validator("timeout", "hang_after")
    @classmethod
    def _is_some_time(cls, seconds: float) -> float:
        if seconds == 0:
            raise Problem("must be more than 0")
        return seconds

    @property
    def main_job(self) -> str:
        """The job that a rank belongs to where no job is named: the first one in the foreground."""
        return next((name for name, job in self.jobs.items() if not job.background), next(iter(self.jobs)))

    @property
    def triggers(self) -> list[Trigger]:
        return [*filter(None, map(self.until_of, self.jobs)), *(each.when for each in self.faults)]

    def until_of(self, name: str) -> Trigger | None:
        job = self.jobs[name]
        return job.until or (None if job.background else self.until)

    def has_rank(self, job: str | None, rank: int) -> bool:
        name = job or self.main_job
        return self.jobs[name].traits.has_open_ranks or rank < sum(self.ranks_by_node(name).values())

    def ranks_by_node(self, name: str) -> dict[str, int]:
        """How many ranks a job has on each of its nodes."""
        job = self.jobs[name]
        nodes = job.nodes or self.cluster.node_names
        counts = job.ranks_per_node
        return dict(zip(nodes, [counts] * len(nodes) if isinstance(counts, int) else counts, strict=True))
