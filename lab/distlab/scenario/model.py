"""A scenario as a frozen, validated value."""

from __future__ import annotations

import shlex
from typing import Any, Literal, TypeVar

from pydantic import Field

from distlab.scenario.base import Part, Port, PortRange, Regex, Seconds
from distlab.scenario.conditions import AnyCondition, Condition
from distlab.scenario.faults import Fault, Trigger
from distlab.scenario.metrics import MetricCheck

LauncherName = Literal["torchrun", "env", "per-node", "slurm", "sbatch", "ray", "hivemind"]
SomeCondition = TypeVar("SomeCondition", bound=Condition)


class Cluster(Part):
    nodes: int = Field(2, ge=1)
    shared: list[str] = Field(default_factory=list)
    private: list[str] = Field(default_factory=list)
    mounts: list[str] = Field(default_factory=list)
    hide: list[str] = Field(default_factory=list)
    conditions: list[AnyCondition] = Field(default_factory=list)
    gpus: Literal["auto", "none", "simulated"] | int = "auto"
    image: str | None = None
    build: str | None = None
    """A Dockerfile, or a folder that holds one. Absolute once loaded."""

    @property
    def node_names(self) -> list[str]:
        return [f"node{index}" for index in range(self.nodes)]

    def conditions_of(self, kind: type[SomeCondition]) -> list[SomeCondition]:
        return [condition for condition in self.conditions if isinstance(condition, kind)]


class Ready(Part):
    """When a server counts as up. Exactly one of the two is set."""

    port: Port | None = None
    output: Regex | None = None


class Job(Part):
    command: str | list[str]
    launcher: LauncherName = "torchrun"
    """Once loaded this is explicit: `per-node` for a background job, `env` for a warm run."""
    options: dict[str, Any] = Field(default_factory=dict)
    ranks_per_node: int | list[int] = 1
    nodes: list[str] | None = None
    env: dict[str, str] = Field(default_factory=dict)
    pass_env: list[str] = Field(default_factory=list)
    after: str | None = None
    background: bool = False
    ready: Ready | None = None
    until: Trigger | None = None
    independent: bool = False

    @property
    def argv(self) -> list[str]:
        return shlex.split(self.command) if isinstance(self.command, str) else list(self.command)


class RankZeroOnly(Part):
    """A file may spell this as a bare pattern."""

    path: str
    job: str | None = None


class Ports(Part):
    allowed: list[PortRange] | None = None


class Checks(Part):
    rank_zero_only: list[RankZeroOnly] = Field(default_factory=list)
    metrics: list[MetricCheck] = Field(default_factory=list)
    ports: Ports = Field(default_factory=Ports)
    replicas: bool = False


class Accept(Part):
    kind: str
    path: str | None = None
    port: Port | None = None
    job: str | None = None
    reason: str | None = None


class Scenario(Part):
    format: Literal[1] = 1
    project: str = "."
    """Absolute, with symlinks resolved, once loaded."""
    cluster: Cluster = Field(default_factory=Cluster)
    jobs: dict[str, Job]
    checks: Checks = Field(default_factory=Checks)
    faults: list[Fault] = Field(default_factory=list)
    accept: list[Accept] = Field(default_factory=list)
    expect: list[str] | None = None
    until: Trigger | None = None
    """Stops every job that has no `until` of its own."""
    matrix: dict[str, list[Any]] = Field(default_factory=dict)
    warm: bool | list[str] = False
    timeout: Seconds = 600
    hang_after: Seconds = 20

    @property
    def main_job(self) -> str:
        """The job that a rank belongs to where no job is named: the first one in the foreground."""
        return next((name for name, job in self.jobs.items() if not job.background), next(iter(self.jobs)))

    def ranks_by_node(self, name: str) -> dict[str, int]:
        """How many ranks a job has on each of its nodes."""
        job = self.jobs[name]
        nodes = job.nodes or self.cluster.node_names
        counts = job.ranks_per_node
        return dict(zip(nodes, [counts] * len(nodes) if isinstance(counts, int) else counts, strict=True))
