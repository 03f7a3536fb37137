"""Which trials to run, in which order, given what the job has been seen to do."""

from __future__ import annotations

from dataclasses import dataclass, field

from distlab.scenario.model import conditions as kinds
from distlab.scenario.model.conditions import Condition
from distlab.trials.conditions import between_nodes, suggested_by_deeds
from distlab.trials.leads import Leads
from distlab.trials.trial import Shape, Trial

_HARSH = (
    "loopback-hostname, no-dns, second-nic, firewall, nat, busy-ports, ipv6-only, dual-stack, a clock that is 10 s off"
)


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

    suggested = suggested_by_deeds(leads, plan.left_out)
    general = between_nodes(scope.can_skew_clocks, plan.left_out)
    if len(narrow) == 1:
        general = []

    add(given.shape)
    for noted in leads.suggested:
        add(noted.shape, *(each for each in noted.ingredients if isinstance(each, Condition)))
    add(narrow)
    for conditions in suggested:
        add(narrow, *conditions)
    if not leads.shares_files:
        plan.left_out["nfs"] = "no rank was seen to use a file that another wrote"
    elif len(narrow) > 1:
        add(narrow, kinds.Nfs())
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


def _harsh(leads: Leads, scope: Scope, nodes: int) -> list[Condition]:
    taken: list[Condition] = [kinds.BusyPorts(ports=[port]) for port in sorted(leads.fixed_ports)[:4]]
    if nodes == 1:
        return taken
    skew = [kinds.ClockSkew()] if scope.can_skew_clocks else []
    names = [kinds.LoopbackHostname(), kinds.NoDns(), kinds.SecondNic(named=True)]
    open_ports: list[int | str] = [*sorted(leads.fixed_ports | {29500})]
    return [*names, *taken, *skew, kinds.Nat(), kinds.Firewall(ports=open_ports), kinds.Ipv6Only(), kinds.DualStack()]
