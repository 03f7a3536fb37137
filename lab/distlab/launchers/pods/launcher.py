"""Runs each pod's containers in order, and starts them again by the manifest's rules."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from distlab.base.errors import ScenarioError
from distlab.history.failed_processes import failed_processes
from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, PlainStart, PreemptionPolicy, Start, Wait
from distlab.launchers.pods.containers import Containers
from distlab.launchers.pods.fresh_disk import remove_own_files
from distlab.protocol.requests import Signal
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.pods import Group, Pod
from distlab.scenario.model.scenario import Scenario

# Kubernetes waits 10 s and more. This is enough for the peers of a failed rank to notice.
_BACKOFF_S = 3.0
# Where a manifest sets no limit, a job that cannot work would never end.
_MOST_RESTARTS_PER_POD = 5
_FIRST_SIGNAL_STATUS = 128


def _gpus_by_node(scenario: Scenario, job: str, _: str) -> dict[str, int]:
    ranks, pods = scenario.ranks_by_node(job), scenario.cluster.pods
    if pods is None:
        return ranks
    own = pods.on_nodes(scenario.cluster.nodes)
    return {
        node: own[node].gpus if own[node].gpus and count == own[node].ranks else count for node, count in ranks.items()
    }


@dataclass(eq=False)
class _LivePod:
    node: str
    pod: Pod
    containers: list[Start]
    """Its init containers, and then the main one."""
    at: int = 0
    is_running: bool = False
    """The container at `at` has been started, and its end has not been dealt with."""
    has_begun: bool = False
    due: float = 0.0
    restarts: int = 0
    errors: list[object] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.at == len(self.containers)


class PodsLauncher(Launcher):
    traits = LauncherTraits(
        world_size="from-launcher",
        command_starts_ranks=True,
        fixes_shape=True,
        runs_pods=True,
        gpus_by_node=_gpus_by_node,
    )
    probes = ("distlab.probe.torch.torchrun_shape",)

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        assert layout.scenario.cluster.pods
        self._pods = layout.scenario.cluster.pods
        self._live: list[_LivePod] = []
        self._restarts: Counter[str] = Counter()
        self._full_restarts = 0
        self._has_failed = self._is_preempted = False

    def launch(self) -> Iterator[Start | Wait]:
        layout, containers = self.layout, Containers(self.layout, self._pods)
        for node in layout.ranks if layout.restarts else ():
            remove_own_files(layout, node, is_new_pod=True)
        for container in () if layout.restarts else self._pods.prerequisites:
            start = containers.preparing(layout.first_node, container)
            yield start
            yield Wait(f"the container {container.name}", lambda: _has_ended(start))  # noqa: B023
            if start.process and start.process.exit and start.process.exit.status:
                self._has_failed = True
                return
        for node, pod in self._pods.on_nodes(layout.scenario.cluster.nodes).items():
            if node in layout.ranks:
                preparing = [containers.preparing(node, each) for each in pod.init_containers]
                self._live.append(_LivePod(node, pod, [*preparing, containers.main(node)]))

    def plain_starts(self) -> Iterator[PlainStart]:
        raise ScenarioError("a manifest's pods need the lab for their names and volumes, so Compose cannot run them")

    def preemption_policy(self) -> PreemptionPolicy:
        return PreemptionPolicy(grace_s=self._pods.grace)

    def on_warning(self, have_ranks_had_sigterm: bool) -> None:
        self._is_preempted = True

    def on_tick(self) -> None:
        for live in self._live:
            if self._has_failed or self._is_preempted:
                return
            if live.is_running:
                self._follow(live)
            if not (live.is_running or live.is_done or self._has_failed) and self._may_start(live):
                self._start(live)

    def _group(self, live: _LivePod) -> Group:
        return self._pods.groups.get(live.pod.group) or Group()

    def _may_start(self, live: _LivePod) -> bool:
        if live.has_begun or (at_once := self._group(live).at_once) is None:
            return time.monotonic() >= live.due
        busy = sum(each.has_begun and not each.is_done for each in self._live if each.pod.group == live.pod.group)
        return busy < at_once and time.monotonic() >= live.due

    def _start(self, live: _LivePod) -> None:
        start = live.containers[live.at]
        if start.process:
            start.identity["replaces"] = start.process.id
        live.is_running = live.has_begun = True
        self.layout.start(start)

    def _follow(self, live: _LivePod) -> None:
        process = live.containers[live.at].process
        if process is None or process.exit is None or process.preemption or self._is_left_to_a_fault(process):
            return
        live.is_running = False
        # A container's other processes end with its first.
        self.layout.connection.ask(live.node, Signal(signal="SIGKILL", roots=[process.id]))
        if not process.exit.status or not (self.layout.history.has_failed(process) or process.exit.signalled_by):
            live.at += 1
        elif self._would_fail_again(live):
            self._has_failed = True
        elif self._may_restart(live, process.exit.status):
            self._restarts[live.pod.group] += 1
            self._restart(live, is_whole=live.pod.restart != "container")
        elif self._full_restarts < self._pods.full_restarts:
            self._restart_all()
        else:
            self._has_failed = True

    def _is_left_to_a_fault(self, process: Process) -> bool:
        """A fault that heals starts again what it killed, and nothing starts on a node that is gone."""
        if (fired := self.layout.history.was_killed(process)) is None:
            return False
        fault = self.layout.scenario.faults[fired.index]
        return fault.kill is None or fault.heal_after is not None or bool(fault.kill.node and not fault.kill.job)

    def _would_fail_again(self, live: _LivePod) -> bool:
        """Whether it has now failed twice in a row by itself and in one place. More tries would only take time."""
        history = self.layout.history
        own = (each for each in failed_processes(history, self.layout.name) if each.cause == "own")
        first = next((each for each in own if each.process.node == live.node), None)
        # A launcher gives up for want of its peers, too.
        if first and (first.actor.role != "launcher" or live.at < len(live.pod.init_containers)):
            status = first.process.exit and first.process.exit.status
            live.errors.append((history.source(first.stack), first.exception.type if first.exception else status))
        else:
            live.errors.append(None)
        is_repeated = len(live.errors) > 1 and live.errors[-1] is not None and live.errors[-1] == live.errors[-2]
        return is_repeated or live.restarts >= _MOST_RESTARTS_PER_POD

    def _may_restart(self, live: _LivePod, status: int) -> bool:
        group, rule = self._group(live), live.pod.restart
        if rule == "never" or (rule == "after-signal" and 0 < status < _FIRST_SIGNAL_STATUS):
            return False
        limits = ((self._restarts[live.pod.group], group.restarts), (live.restarts, group.restarts_per_pod))
        return all(limit is None or count < limit for count, limit in limits)

    def _restart(self, live: _LivePod, is_whole: bool) -> None:
        live.restarts += 1
        live.is_running, live.due = False, time.monotonic() + _BACKOFF_S
        live.at = 0 if is_whole else live.at
        remove_own_files(self.layout, live.node, is_new_pod=is_whole)

    def _restart_all(self) -> None:
        self._full_restarts += 1
        self._restarts.clear()
        self.layout.connection.ask_all(self.layout.ranks, Signal(signal="SIGKILL", job=self.layout.name))
        for live in self._live:
            self._restart(live, is_whole=True)
            live.has_begun = False

    def is_finished(self, starts: list[Start]) -> bool:
        if self._has_failed:
            return all(map(_has_ended, starts))
        awaited = [each for each in self._live if each.pod.is_awaited] or self._live
        return all(each.is_done or self._is_lost(each) for each in awaited)

    def _is_lost(self, live: _LivePod) -> bool:
        process = live.containers[live.at].process
        return bool(process and process.exit and self._is_left_to_a_fault(process))

    def is_failing(self, starts: list[Start]) -> bool:
        return self._has_failed

    def may_linger(self, process: Process) -> bool:
        return any(each.node == process.node and not each.pod.is_awaited for each in self._live)


def _has_ended(start: Start) -> bool:
    return bool(start.process and start.process.exit)
