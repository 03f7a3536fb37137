"""Hands out clusters: it chooses the runtime, and keeps what is worth keeping for the next run."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
import threading
from collections.abc import Callable, Iterable

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.paths import absolute
from distlab.cluster.caller_system import caller_system
from distlab.cluster.cluster import Blueprint, LiveCluster
from distlab.cluster.conditions import skewed_nodes
from distlab.cluster.demands import demands_of
from distlab.cluster.disks import mounted_files, plan_disks
from distlab.cluster.environment import base_environment
from distlab.cluster.gpus import Gpus, choose_gpus
from distlab.cluster.images import bundled_build, fit_to_image, image_source, with_callers_arguments
from distlab.cluster.lessons import Lessons
from distlab.cluster.node_settings import Wiring
from distlab.cluster.pods import with_room_for
from distlab.runtimes.base import ClusterPlan, ImageChanged, NeedsImage, Runtime, System, Templates
from distlab.runtimes.registry import SPREAD, candidates, is_spread, make_runtime
from distlab.runtimes.scratch import dead_folders, remove_tree
from distlab.scenario.model.scenario import Scenario

_IDLE_CLUSTERS_KEPT = 2


_log = logging.getLogger(__name__)


class NoRuntime(LabError):
    def __init__(self, failures: dict[str, LabError]) -> None:
        reasons = ". ".join(f"{name}: {error}" for name, error in failures.items())
        if list(failures) == [SPREAD]:
            super().__init__(reasons)
        else:
            super().__init__(f"no runtime could make the cluster. {reasons}. See `distlab doctor`")
        self.failures = failures
        self.code = next((each.code for each in failures.values() if each.code != LabError.code), LabError.code)


class ClusterPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runtimes: dict[str, Runtime] = {}
        self._idle: list[tuple[LiveCluster, str]] = []

    def runtime(self, name: str, caller: Caller, announce: Callable[[str], None] = lambda _: None) -> Runtime:
        """On first use, a runtime is cleared of what this user's dead runs left in it."""
        with self._lock:
            if name not in self._runtimes:
                runtime = make_runtime(name, caller)
                if runtime.announcement:
                    announce(runtime.announcement)
                with contextlib.suppress(LabError):
                    runtime.remove_leftovers()
                for folder in dead_folders(caller):
                    remove_tree(folder)
                self._runtimes[name] = runtime
            return self._runtimes[name]

    def acquire(
        self,
        scenario: Scenario,
        choice: str | None,
        caller: Caller,
        wiring: Wiring,
        run_folders: Iterable[str],
        fingerprint: str,
        tell: Callable[[str], None] = lambda _: None,
        announce: Callable[[str], None] = lambda _: None,
    ) -> tuple[LiveCluster, Gpus]:
        """Takes the first runtime on which the cluster comes up. Raises NoRuntime with each one's reason."""
        run_folders = tuple(run_folders)
        source = image_source(scenario, run_folders)
        tries = [
            (name, source) for name in candidates(choice, caller, bool(scenario.warm), has_image=source is not None)
        ]
        failures: dict[str, LabError] = {}
        while tries:
            name, source = tries.pop(0)
            try:
                runtime = self.runtime(name, caller, announce)
                _log.debug("trying the runtime %s", name)
                if source:
                    system = runtime.image_system(with_callers_arguments(source, caller), tell)
                elif is_spread(name, caller):
                    raise LabError("the nodes need an image that the cluster can pull; name one with --image")
                else:
                    system = _callers_system(scenario, caller)
                gpus = choose_gpus(scenario, runtime, system, caller)
                blueprint = _blueprint(scenario, system, wiring, gpus, run_folders, caller)
                lessons = Lessons(scenario, system, gpus.mode, caller) if scenario.warm else None
                if cluster := self._reuse(runtime, blueprint, fingerprint):
                    cluster.warm_up(lessons)
                return cluster or LiveCluster(runtime, blueprint, caller, lessons, tell), gpus
            except LabError as error:
                _log.debug("%s: %s", name, error)
                if isinstance(error, NeedsImage) and source is None and (build := bundled_build(scenario)):
                    tries.append((name, build))
                elif isinstance(error, ImageChanged):
                    tries.append((name, source))
                else:
                    failures[name] = error
        raise NoRuntime(failures)

    def _reuse(self, runtime: Runtime, blueprint: Blueprint, fingerprint: str) -> LiveCluster | None:
        with self._lock:
            for entry in self._idle:
                if entry[0].runtime is runtime and entry[0].blueprint == blueprint and entry[1] == fingerprint:
                    self._idle.remove(entry)
                    return entry[0]
        return None

    def release(self, cluster: LiveCluster, fingerprint: str, may_reuse: bool) -> None:
        spent = [cluster]
        try:
            if cluster.lessons:
                cluster.lessons.learn()
            with contextlib.suppress(LabError):
                if may_reuse and cluster.runtime.is_worth_reusing and cluster.plan.templates and cluster.reset():
                    with self._lock:
                        self._idle.append((spent.pop(), fingerprint))
                        spent += [self._idle.pop(0)[0] for _ in self._idle[_IDLE_CLUSTERS_KEPT:]]
        finally:
            for each in spent:
                each.close()

    def close(self) -> None:
        with contextlib.ExitStack() as undo:
            while self._runtimes:
                undo.callback(self._runtimes.popitem()[1].close)
            while self._idle:
                undo.callback(self._idle.pop()[0].close)


def _callers_system(scenario: Scenario, caller: Caller) -> System:
    if sys.platform != "linux":
        raise NeedsImage("nodes can use the caller's own system only on Linux; give them an `image`")
    mounts = [absolute(each, scenario.project, caller.home_in_nodes) for each in scenario.cluster.mounts]
    return caller_system(scenario.project, caller, mounts)


def _blueprint(
    scenario: Scenario, system: System, wiring: Wiring, gpus: Gpus, run_folders: Iterable[str], caller: Caller
) -> Blueprint:
    home, nodes = caller.home_in_nodes, tuple(scenario.cluster.node_names)
    disks = plan_disks(scenario, home, run_folders)
    if system.image:
        disks = fit_to_image(scenario, system, disks, caller)
    elif wiring.pods:
        volumes = [disk.path for disk in disks if not disk.seed and disk.path not in ("/tmp", home)]
        system = with_room_for(system, [*volumes, *wiring.pods.links, *wiring.pods.files])
    pods = wiring.pods.by_node if wiring.pods else {}
    hostnames = {node: pod.hostname for node, pod in pods.items()}
    shared_memory = {node: pod.shared_memory_bytes for node, pod in pods.items() if pod.shared_memory_bytes}
    plan = ClusterPlan(nodes, system, disks, gpus.devices, _templates(scenario, system, home), hostnames, shared_memory)
    files = tuple(mounted_files(scenario, home))
    demands = demands_of(scenario, wiring, disks, files)
    plan = dataclasses.replace(plan, has_fuse=wiring.nfs is not None, with_ipv6=wiring.with_ipv6, demands=demands)
    return Blueprint(plan, wiring, home, files)


def _templates(scenario: Scenario, system: System, home: str) -> Templates | None:
    if scenario.warm is False:
        return None
    modules = [] if scenario.warm is True else scenario.warm
    argv = (system.python, "-c", "from distlab.probe.warm.template import main; main()", *modules)
    variables = base_environment(system, home) | {"DISTLAB_PROBE": "off"}
    has_one_rank = all(sum(scenario.ranks_by_node(job).values()) == 1 for job in scenario.jobs)
    count, skewed = 1 if has_one_rank and len(scenario.jobs) == 1 else 2, skewed_nodes(scenario, system)
    if scenario.cluster.nodes == 1:
        variables |= skewed.pop("node0", {})
    apart = tuple((node, tuple(own.items())) for node, own in skewed.items())
    has_one_rank &= not any(job.traits.command_starts_ranks for job in scenario.jobs.values())
    return Templates(argv, tuple(variables.items()), count, apart)
