"""Whether the evidence that a check rests on is whole."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import ranks_of
from distlab.checks.planning import ActiveCheck
from distlab.history.coverage import FROM_THE_WATCHER, has_run, losses, ranks_without, was_recorded
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.protocol.events import EvidenceLost, LabTrouble, Probed, VariantRun
from distlab.scenario.model.registry import installed_checks


def why_unrecorded(active: ActiveCheck, history: History) -> Reason | None:
    """Why a run holds none of some evidence that the check needs."""
    kinds = [*active.check.needs(active.settings), *active.check.events]
    unrecorded = [kind for kind in kinds if not was_recorded(history, kind)]
    if not history.run.watched and any(kind in FROM_THE_WATCHER for kind in unrecorded):
        return Reason("not-watched", "the watcher was off (--no-watch), so files and ports were not seen")
    if unrecorded or (active.probes() and was_recorded(history, Probed) and active.name not in history.run.checks):
        return Reason("not-recorded", f"this run did not record what {active.name} needs; run the job again")
    return None


def troubles(active: ActiveCheck, runs: Runs) -> list[Reason]:
    """All that keeps the check from passing, in the run and in the variants that it asked for."""
    reasons = list(_troubles_in(active, runs.main.history))
    for variant in (each.name for each in runs.main.history.of(VariantRun) if each.check == active.name):
        if variant in runs:
            found = _troubles_in(active, runs[variant].history)
            reasons += [Reason(each.code, f"in the run {variant}, {each}") for each in found]
        else:
            reasons.append(Reason("variant-missing", f"the run {variant}, which it compares with, is not there"))
    return reasons


def is_in_vain(active: ActiveCheck, runs: Runs) -> bool:
    """Whether no further run could let the check pass."""
    return bool(why_unrecorded(active, runs.main.history) or troubles(active, runs))


def lab_troubles(check: str, history: History) -> list[Reason]:
    return [Reason(each.code, each.reason) for each in history.of(LabTrouble) if each.check in (check, "run")]


def _troubles_in(active: ActiveCheck, history: History) -> Iterator[Reason]:
    yield from lab_troubles(active.name, history)
    probes = active.probes()
    kinds = [*active.check.needs(active.settings), *active.check.events]
    for loss in losses(history, kinds, probes):
        yield Reason("probe-failed" if loss.cause == "probe-failed" else "evidence-lost", loss.detail)
    for loss in history.of(EvidenceLost) if not all(probe.is_the_labs for probe in probes.values()) else ():
        # Any other package's probe may have sent it.
        if loss.cause == "malformed" and not any(tag in installed_checks().events for tag in loss.evidence):
            yield Reason("evidence-lost", f"{loss.detail}; list its class in the check's `events`")
    yield from unprobed_ranks(active, history)


def unprobed_ranks(active: ActiveCheck, history: History) -> Iterator[Reason]:
    for probe in active.probes() if active.name in history.run.checks else ():
        if missed := ranks_of(ranks_without(history, probe)):
            text = f"{name_ranks(missed)} ran without the probe {probe}; start Python without -I, -S, -E and `env -i`"
            yield Reason("evidence-lost", text)


def has_nothing_probed(active: ActiveCheck, history: History) -> bool:
    probes = active.probes()
    return bool(probes) and was_recorded(history, Probed) and not any(has_run(history, probe) for probe in probes)
