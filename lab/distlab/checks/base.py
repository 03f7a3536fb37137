"""A check: the one object that knows what to record, which other runs to make, and how to judge them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from distlab.history.observations import Observation
from distlab.history.result import Comparison, Finding, NotChecked, Note, SideBySide
from distlab.history.runs import Runs
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import DeclaredCheck
from distlab.scenario.model.scenario import Scenario


@dataclass
class Outcome:
    """What a check hands back, before `accept` and `expect` are applied. With nothing set, it passes."""

    findings: list[Finding] = field(default_factory=list)
    absences: list[Finding] = field(default_factory=list)
    """Findings that something is not there, such as a dump. If a job failed, they are its consequences."""
    notes: list[Note] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """Why the check could not tell, and what to do."""
    nothing_to_check: str | None = None
    """Why there was nothing to look at. That is unknown if the user asked for the check, and no verdict otherwise."""
    summary: str | None = None
    """What was checked, shown if it passes."""
    comparisons: list[Comparison] = field(default_factory=list)
    side_by_side: list[SideBySide] = field(default_factory=list)
    left_out: list[NotChecked] = field(default_factory=list)
    """Parts of the check that were not made, as when a finding stood in their way. They are no part of the verdict."""

    def checked(self) -> Outcome:
        """A copy that the lab may change. Raises TypeError for a field that holds something else than it should."""

        def listed(name: str, kind: type[Any]) -> list[Any]:
            value = getattr(self, name)
            items = [value] if isinstance(value, kind) else list(value or ())
            if strays := [each for each in items if not isinstance(each, kind)]:
                raise TypeError(f"an Outcome's `{name}` holds a {kind.__name__} each, and not {strays[0]!r}")
            return items

        for name in ("nothing_to_check", "summary"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"an Outcome's `{name}` is text, and not {getattr(self, name)!r}")
        kinds = {"findings": Finding, "absences": Finding, "notes": Note, "unknown": str, "comparisons": Comparison}
        kinds |= {"side_by_side": SideBySide, "left_out": NotChecked}
        lists: dict[str, Any] = {name: listed(name, kind) for name, kind in kinds.items()}
        return replace(self, **lists)


class Check(DeclaredCheck, ABC):
    """One instance serves every run, from any thread, so it keeps no state."""

    findings_outlast_losses: ClassVar[bool] = False
    """True if a finding stands although other evidence was lost. Otherwise the check is then only unknown."""

    def observe(self, settings: Any) -> Iterable[Observation]:
        """The probes to install, and whatever else to record."""
        return ()

    def needs(self, settings: Any) -> Iterable[type[Message]]:
        """The lab's own kinds of event that its verdict rests on. It is unknown if any were lost or not recorded."""
        return ()

    def variants(self, settings: Any, runs: Runs) -> Mapping[str, Scenario]:
        """The other runs that it wants, by name. It is asked again after them, until it names no new one."""
        return {}

    def likely_variants(self, settings: Any, runs: Runs) -> Mapping[str, Scenario]:
        """Those that it will probably want next. The lab may make them ahead, and drops any that it never wants."""
        return {}

    def may_differ_on_a_shared_disk(self, settings: Any, runs: Runs) -> bool:
        """Asked by an audit once the check has held on private disks, if it `rests_on_disks`."""
        return True

    def found_settings(self, settings: Any, runs: Runs) -> Mapping[str, Any]:
        """What to put under `checks:` in the scenario that repeats an audit, as a file would hold it."""
        return {}

    @abstractmethod
    def judge(self, settings: Any, runs: Runs) -> Outcome:
        """Pure: it looks at nothing but its arguments, so a stored run can be judged again."""
