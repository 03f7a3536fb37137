"""What a check and a launcher say about themselves, so that nothing else need know them by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import BaseModel

from distlab.protocol.events import Event
from distlab.scenario.model.parts import Part
from distlab.scenario.model.problems import Keys, Origins

if TYPE_CHECKING:
    from distlab.scenario.model.scenario import Job, Scenario


@dataclass(frozen=True)
class FindingKind:
    name: str
    """As `accept`, `expect` and `result.json` spell it."""
    meaning: str = ""
    """What happened, in one clause. `distlab explain` lists it beside the name."""
    is_about_a_port: bool = False
    """Then `--accept KIND:N` names a port, and not a path."""
    repeats_per_file: bool = False
    """Findings about files that differ only in their numbers, as checkpoints do, become one."""
    moves_with_shape: bool = False
    """The same bug is blamed on another rank and line on another cluster, so a hunt knows it by its kind alone."""
    explanation: str = ""
    """Markdown for `distlab explain KIND`. The lab's own kinds keep theirs in report/explaining/kinds/."""


class NoSettings(Part):
    """For a check that is only on or off."""


class DeclaredCheck:
    """The part of a check that a scenario needs. `distlab.Check` adds what a run needs."""

    name: ClassVar[str]
    """Its key under `checks:`, and its name in the result."""
    description: ClassVar[str] = ""
    Settings: ClassVar[type[BaseModel]] = NoSettings
    kinds: ClassVar[tuple[FindingKind, ...]] = ()
    events: ClassVar[tuple[type[Event], ...]] = ()
    """The kinds of event that its probes add to the history."""
    is_default: ClassVar[bool] = False
    """On unless the scenario turns it off."""
    is_audited: ClassVar[bool] = False
    """An audit turns it on, although it is no default."""
    rests_on_disks: ClassVar[bool] = False
    """Its experiments may come out otherwise on a shared disk, so an audit makes them on both."""
    has_key: ClassVar[bool] = True
    """False if a scenario has no say in it."""

    def settings_in(self, scenario: Scenario) -> BaseModel | None:
        """None if the check is off."""
        chosen = scenario.checks.get(self.name, self.is_default or (self.is_audited and bool(scenario.audit)))
        return chosen if isinstance(chosen, BaseModel) else self.Settings() if chosen else None

    def parts_with_names(self, settings: Any) -> Iterable[tuple[Keys, object]]:
        """The parts of its settings whose `job`, `node` and `rank` must exist, each with its place in them."""
        return ()

    def fit_settings(self, settings: Any, scenario: Scenario) -> BaseModel | None:
        """Its settings for a scenario that has been reshaped. None turns it off."""
        fitted: BaseModel = settings
        return fitted

    def amend_schema(self, parts: dict[str, Any]) -> None:
        """Adds the short forms that its settings take to their JSON Schema."""


class DerivedSettings(Protocol):
    def apply(self, document: dict[str, Any], origins: Origins) -> None: ...


@dataclass(frozen=True)
class LauncherTraits:
    world_size: Literal["planned", "from-launcher", "any"] = "planned"
    """The size of group that the ranks should ask for."""
    has_open_ranks: bool = False
    """The job chooses its own number of ranks, so a scenario may name any."""
    command_starts_ranks: bool = False
    """The command runs once on each node, and may or may not follow the shape that it is told."""
    sets_torch_variables: bool = False
    """A rank can join its group from RANK, WORLD_SIZE and MASTER_ADDR alone."""
    may_leave_nodes_out: bool = False
    """It may finish the job on the first node to arrive."""

    needs_lab: bool = False
    """It starts ranks through the lab's own programs, so its jobs have no Compose file."""
    fixes_shape: bool = False
    """The job's own files say how many nodes and ranks it has."""
    runs_pods: bool = False
    """It starts the pods of `cluster.pods`, and cannot do without them."""
    task_launcher: str | None = None
    """With a fixed shape: the launcher under which one of its tasks runs alone."""
    shape_options: tuple[str, ...] = ()
    """Its options that repeat the shape, and so are dropped when that changes."""
    place_options: tuple[str, ...] = ()
    """Its options that may name a node."""

    means_torch: bool = False
    """Every rank is sure to import torch. Under other launchers a rank may be any small program."""
    processes_per_node: int = 0
    """Its own, beside the ranks."""
    node_megabytes: tuple[int, int] | None = None
    """The least and the usual memory of a node, if that does not depend on its ranks."""

    for_job: Callable[[Job], LauncherTraits] | None = None
    """The traits that it has with this job, if they depend on the command."""
    launcher_for: Callable[[list[str]], str | None] | None = None
    """The launcher that a command gets if it starts with a program of this one's family, and none is named."""
    check_job: Callable[[Job], None] | None = None
    """Raises a Problem for a job that it cannot run."""
    gpus_by_node: Callable[[Scenario, str, str], dict[str, int]] | None = None
    """Given a job's name and the caller's home: the GPUs that it needs, if that is not one for each rank."""
    derive_settings: Callable[[dict[str, Any], Path, str], DerivedSettings | None] | None = None
    """Derives settings from the project's files, such as the shape that a batch script asks for.

    It gets a copy of the document, not yet validated, as the user's overrides leave it (they may be what names the
    launcher and the script), the project and the caller's home. What it returns is applied before those overrides,
    so they win. It may raise a Problem or a ScenarioError.
    """


def option_name(typed: str) -> str:
    """A launcher's option as its flag is spelled, without the dashes in front."""
    return typed.lstrip("-").replace("_", "-")
