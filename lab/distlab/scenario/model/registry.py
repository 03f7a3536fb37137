"""The checks and the launchers that a scenario may name.

They lie in higher layers, and are found by name in the same way as another package's checks are. This layer knows
only what they declare.
"""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import BaseModel

from distlab.protocol import audit, events, probe_channel, reports, requests
from distlab.protocol.events import Event
from distlab.protocol.message import Message, kinds_in
from distlab.scenario.model.declarations import DeclaredCheck, FindingKind, LauncherTraits

# In the order in which a result lists them.
CHECKS = (
    "distlab.checks.failure.check:RunCheck",
    "distlab.checks.files.check:FilesCheck",
    "distlab.checks.ports:PortsCheck",
    "distlab.checks.files.rank_zero:RankZeroOnlyCheck",
    "distlab.checks.metrics.check:MetricsCheck",
    "distlab.checks.training.data:DataCheck",
    "distlab.checks.training.replicas:ReplicasCheck",
    "distlab.checks.training.collectives:CollectivesCheck",
    "distlab.checks.gradients.check:GradientsCheck",
    "distlab.checks.evaluation.check:EvaluationCheck",
    "distlab.checks.resume.check:ResumeCheck",
    "distlab.checks.faults:FaultsCheck",
)
LAUNCHERS = {
    "torchrun": "distlab.launchers.torchrun:TorchrunLauncher",
    "env": "distlab.launchers.env:EnvLauncher",
    "per-node": "distlab.launchers.per_node:PerNodeLauncher",
    "slurm": "distlab.launchers.slurm.tasks:SlurmLauncher",
    "sbatch": "distlab.launchers.slurm.sbatch:SbatchLauncher",
    "ray": "distlab.launchers.ray:RayLauncher",
    "hivemind": "distlab.launchers.hivemind:HivemindLauncher",
    "head": "distlab.launchers.head:HeadLauncher",
    "mpirun": "distlab.launchers.mpirun:MpirunLauncher",
    "deepspeed": "distlab.launchers.deepspeed:DeepSpeedLauncher",
    "accelerate": "distlab.launchers.accelerate:AccelerateLauncher",
    "pods": "distlab.launchers.pods.launcher:PodsLauncher",
}
ENTRY_POINT_GROUP = "distlab.checks"


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module), name)


def launcher_class(name: str) -> Any:
    return _load(LAUNCHERS[name])


def traits_of(launcher: str) -> LauncherTraits:
    traits: LauncherTraits = launcher_class(launcher).traits
    return traits


@dataclass
class InstalledChecks:
    by_name: dict[str, DeclaredCheck] = field(default_factory=dict)
    kinds: dict[str, FindingKind] = field(default_factory=dict)
    events: dict[str, type[Event]] = field(default_factory=lambda: events.KINDS | audit.KINDS)
    """Every kind of event that a history may hold, by its stored name."""
    broken: dict[str, str] = field(default_factory=dict)
    """Why other packages' checks could not be loaded. That must not stop the runs that do not use them."""

    def add(self, check: DeclaredCheck) -> None:
        self.by_name[check.name] = check
        self.kinds = {kind.name: kind for kind in check.kinds} | self.kinds
        self.events |= kinds_in(check.events, Event)

    def add_foreign(self, name: str, kind: Any) -> None:
        """Raises TypeError if it is not a check that can live beside the others."""
        if not (isinstance(kind, type) and issubclass(kind, DeclaredCheck)):
            raise TypeError("it is not a subclass of distlab.Check")
        if getattr(kind, "name", None) != name or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            raise TypeError(f"its `name` must be that of its entry point, {name!r}, and one word")
        if name in self.by_name:
            raise TypeError("another check has that name")
        if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, BaseModel)):
            raise TypeError("its `Settings` must be a pydantic model")
        if not _is_sequence_of(kind.kinds, FindingKind):
            raise TypeError("its `kinds` must be a tuple of distlab.FindingKind")
        if not _is_sequence_of(kind.events, type) or not all(issubclass(each, Event) for each in kind.events):
            raise TypeError("its `events` must be a tuple of subclasses of distlab.ProcessEvent")
        taken = self.events | reports.KINDS | requests.REPLIES | kinds_in(vars(probe_channel).values(), Message)
        for event in kind.events:
            if taken.get(event.TAG, event) is not event:
                raise TypeError(f"the name of its event {event.__name__} is taken")
            if reserved := event.FIELDS.keys() & {"event", "payload", "node", *vars(Message)}:
                raise TypeError(f"its event {event.__name__} cannot have a field named {min(reserved)}")
        if kind.is_default:
            kind.Settings()
        self.add(kind())


def _is_sequence_of(value: object, kind: type) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, kind) for each in value)


@cache
def installed_checks() -> InstalledChecks:
    from importlib.metadata import entry_points

    checks = InstalledChecks()
    for reference in CHECKS:
        checks.add(_load(reference)())
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            checks.add_foreign(entry.name, entry.load())
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            checks.broken[entry.name] = f"the check {entry.name} ({entry.value}) could not be loaded: {why}"
    return checks
