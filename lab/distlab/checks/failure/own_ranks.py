"""Tells how to run a job that starts its own ranks or is written for one machine, where that may be all it needs."""

from __future__ import annotations

from distlab.checks.failure.network import is_own_host
from distlab.checks.failure.world import RUN_ONCE_PER_NODE
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import Joining, Rendezvous
from distlab.scenario.model.scenario import Scenario

_OF_MEETING = ("world-mismatch", "rendezvous-mismatch", "loopback-only", "unreachable", "port-in-use", "hang")


def advise_on_own_ranks(scenario: Scenario, history: History, finding: Finding) -> None:
    if finding.kind not in _OF_MEETING or finding.job is None:
        return
    joins = [each for each in history.of(Joining) if history.actor(each).job == finding.job]
    if finding.kind != "world-mismatch" and all(history.roster.processes[each.process].joined for each in joins):
        return
    joiners = {each.process for each in joins}
    hosts = [each.host for each in history.of(Rendezvous) if each.process in joiners]
    nodes = {each.node for each in joins}
    is_for_one_machine = len(nodes) > 1 and bool(hosts) and all(map(is_own_host, hosts))
    is_spawned = any("/multiprocessing/" in frame[0] for each in joins for frame in each.stack)
    needs_per_node = is_spawned and scenario.jobs[finding.job].traits.sets_torch_variables
    if is_for_one_machine and (is_spawned or finding.kind == "world-mismatch"):
        flags = f"{'--launcher per-node ' * needs_per_node}--nodes 1 --ranks-per-node {max(2, joins[0].world)}"
        otherwise = finding.fix or "let them meet at $MASTER_ADDR"
        finding.fix = f"the ranks meet on localhost. If the job is for one machine, pass {flags}. If not, {otherwise}"
    elif needs_per_node:
        finding.fix = RUN_ONCE_PER_NODE
