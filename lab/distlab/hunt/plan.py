"""Which trials to run, in which order, given what the job has been seen to do."""

from __future__ import annotations

from dataclasses import dataclass, field

from distlab.hunt.trial import Leads, Shape, Trial
from distlab.scenario.model import conditions as kinds
from distlab.scenario.model.conditions import Condition

_HARSH = "loopback-hostname, no-dns, second-nic, firewall, nat, busy-ports, a clock that is 10 s off"
_LONGEST_DISK_DELAY_S, _ALL_DISK_DELAYS_S = 2.0, 8.0
# Enough to change a name that has seconds in it, and within what hivemind allows.
_MILD_SKEW_S = 2
_LATENESS_S = 3


@dataclass(frozen=True)
class Scope:
    harsh: bool = False
    """Also what a correct job fails on unless it is set up for it."""
    can_skew_clocks: bool = True


@dataclass
class Plan:
    trials: list[Trial] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """What is not tried, and why."""


def make_plan(given: Trial, leads: Leads, scope: Scope, can_reshape: bool) -> Plan:
    """Every trial keeps the conditions and faults that the scenario has."""
    plan = Plan()
    narrow: Shape = (1, 1) if can_reshape else given.shape
    wide: Shape = (2, 2) if can_reshape else given.shape

    def add(shape: Shape, *conditions: Condition) -> None:
        if (trial := Trial(shape, given.ingredients).plus(conditions)) not in plan.trials:
            plan.trials.append(trial)

    suggested = _suggested(leads, plan.left_out)
    general: list[Condition] = [kinds.ShuffledRanks(), kinds.LateNode(seconds=_LATENESS_S)]
    if scope.can_skew_clocks:
        general.append(kinds.ClockSkew(seconds=_MILD_SKEW_S))
    else:
        plan.left_out["clock-skew"] = "libfaketime is not installed"
    if len(narrow) == 1:
        general = []

    add(given.shape)
    for noted in leads.suggested:
        add(noted.shape, *(each for each in noted.ingredients if isinstance(each, Condition)))
    add(narrow)
    for conditions in suggested:
        add(narrow, *conditions)
    add(wide)
    for condition in general:
        add(narrow, condition)
    # Three ranks split most data unevenly.
    for shape in [(2,), (1, 1, 1)] if can_reshape else []:
        add(shape)
    if scope.harsh:
        for condition in _harsh(leads, scope, len(narrow)):
            add(narrow, condition)
    else:
        plan.left_out[_HARSH] = "a correct job can fail on these; --harsh tries them"
    # Last, all at once on the larger shape: the shrinker sorts out which of them matter.
    together = {each.name: each for conditions in reversed(suggested) for each in conditions}
    add(max(wide, given.shape, key=sum), *together.values(), *general)
    return plan


def slow_disk(leads: Leads, rank: int, job: str | None = None) -> kinds.SlowDisk:
    """Each write is delayed, so the more of them a job makes, the shorter the delay."""
    seconds = min(_LONGEST_DISK_DELAY_S, max(0.01, round(_ALL_DISK_DELAYS_S / max(leads.writes, 1), 2)))
    return kinds.SlowDisk(rank=rank, seconds=seconds, job=job)


def _suggested(leads: Leads, left_out: dict[str, str]) -> list[tuple[Condition, ...]]:
    suggested: list[tuple[Condition, ...]] = []
    if leads.probes_ports:
        suggested.append((kinds.PortThief(),))
    else:
        left_out["port-thief"] = "no rank was seen to find a port free and let it go"
    if not leads.writes:
        left_out["shared-disk, slow-disk"] = "no rank was seen to write in the project or a shared folder"
        return suggested
    suggested.append((kinds.SharedDisk(),))
    for rank in (0, 1) if leads.has_other_writers else (0,):
        # A late write matters only to ranks that see the same disk.
        suggested.append((kinds.SharedDisk(), slow_disk(leads, rank)))
    return suggested


def _harsh(leads: Leads, scope: Scope, nodes: int) -> list[Condition]:
    taken: list[Condition] = [kinds.BusyPorts(ports=[port]) for port in sorted(leads.fixed_ports)[:4]]
    if nodes == 1:
        return taken
    skew = [kinds.ClockSkew()] if scope.can_skew_clocks else []
    names = [kinds.LoopbackHostname(), kinds.NoDns(), kinds.SecondNic(named=True)]
    open_ports: list[int | str] = [*sorted(leads.fixed_ports | {29500})]
    return [*names, *taken, *skew, kinds.Nat(), kinds.Firewall(ports=open_ports)]
