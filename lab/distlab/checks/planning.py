"""Asks a scenario's checks what they want recorded, and which other runs they want made."""

from __future__ import annotations

import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pydantic import BaseModel

from distlab.checks.base import Check
from distlab.checks.probe_source import package
from distlab.history.observations import Observations, Probe, ReadValues, WatchFiles
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.protocol.events import LabTrouble
from distlab.scenario.loading.cross_checks import cross_check
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import alone

MAX_VARIANTS = 100


class ActiveCheck(NamedTuple):
    check: Check
    settings: BaseModel

    @property
    def name(self) -> str:
        return self.check.name

    def probes(self) -> dict[str, Probe]:
        """By their names in the history."""
        probes = [each for each in self.check.observe(self.settings) if isinstance(each, Probe)]
        if len(named := {f"{self.name}/{probe.name}": probe for probe in probes}) < len(probes):
            raise ValueError("two of its probes have one name")
        return named

    def crash(self) -> Reason:
        """For the exception that is being handled."""
        return Reason("crashed", f"the check {self.name} crashed; please report this.\n{traceback.format_exc()}")


def active_checks(scenario: Scenario) -> Iterator[ActiveCheck]:
    for check in installed_checks().by_name.values():
        if (settings := check.settings_in(scenario)) is not None:
            assert isinstance(check, Check)
            yield ActiveCheck(check, settings)


def wanted_variants(active: ActiveCheck, runs: Runs, asked: Collection[str]) -> dict[str, Scenario]:
    """Those that the check has not `asked` for before. Raises if one cannot be run."""
    return _fit_to_run(active.check.variants(active.settings, runs), runs, asked)


def likely_variants(active: ActiveCheck, runs: Runs, asked: Collection[str]) -> dict[str, Scenario]:
    return _fit_to_run(active.check.likely_variants(active.settings, runs), runs, asked)


def _fit_to_run(variants: Mapping[str, Scenario], runs: Runs, asked: Collection[str]) -> dict[str, Scenario]:
    wanted = {name: alone(each) for name, each in variants.items() if name not in asked}
    if len(asked) + len(wanted) > MAX_VARIANTS:
        raise ValueError(f"it asks for more than {MAX_VARIANTS} other runs")
    for name, scenario in wanted.items():
        if not re.fullmatch(r"\w[\w.-]{0,79}", name):
            raise ValueError(f"a variant's name is that of a folder, so it cannot be {name!r}")
        if name in runs and runs[name].scenario != scenario:
            raise ValueError(f"another check has a different variant named {name}")
        cross_check(scenario)
    return wanted


def plan_observations(scenario: Scenario) -> tuple[Observations, list[LabTrouble]]:
    """A check that crashes here is unknown, and the others go on."""
    plan, troubles = Observations(), []
    for active in active_checks(scenario):
        plan.checks.append(active.name)
        try:
            plan.probes |= {name: package(probe) for name, probe in active.probes().items()}
            for wish in active.check.observe(active.settings):
                if isinstance(wish, WatchFiles):
                    plan.file_patterns.append(wish.pattern)
                elif isinstance(wish, ReadValues):
                    plan.reads.append(wish)
                elif not isinstance(wish, Probe):
                    raise TypeError(f"`observe` returns probes, and not {wish!r}")
        except Exception:
            troubles.append(LabTrouble(check=active.name, reason=active.crash(), code="crashed"))
        plan.events += active.check.events
    return plan, troubles
