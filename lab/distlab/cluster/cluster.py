"""Brings a planned cluster up on a runtime, and takes it down."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from distlab.base.caller import Caller
from distlab.base.interrupts import uninterrupted
from distlab.base.paths import is_within
from distlab.cluster.connection import Connection
from distlab.cluster.copying import copy_entry, copy_folder
from distlab.cluster.lessons import Lessons
from distlab.cluster.node_settings import Wiring, settings_by_node
from distlab.protocol.requests import MountNfs, Reset, WarmUp
from distlab.runtimes.base import ClusterPlan, Disk, NoFuse, Runtime
from distlab.runtimes.scratch import Scratch


@dataclass(frozen=True)
class Blueprint:
    """All that goes into making a cluster. Runs with equal blueprints can use one in turn."""

    plan: ClusterPlan
    wiring: Wiring
    home: str
    files: tuple[str, ...] = ()
    """Single files of the caller's that every node gets a copy of."""


class LiveCluster:
    def __init__(
        self,
        runtime: Runtime,
        blueprint: Blueprint,
        caller: Caller,
        lessons: Lessons | None,
        tell: Callable[[str], None],
    ) -> None:
        """Raises LabError if the runtime cannot make the nodes, and then leaves nothing behind."""
        self.runtime = runtime
        self.blueprint = blueprint
        self.plan = plan = blueprint.plan
        self._undo = contextlib.ExitStack()
        try:
            with uninterrupted():
                scratch = Scratch(caller, outside_of=[disk.seed for disk in plan.disks if disk.seed])
                self._undo.callback(scratch.remove)
            nodes = runtime.start(plan, scratch, tell)
            self._undo.callback(nodes.remove)
            self.spread, self.remarks = nodes.spread, nodes.remarks
            self.addresses = blueprint.wiring.main_addresses(nodes.addresses)
            self.second_addresses = blueprint.wiring.second_addresses(self.addresses)
            self.connection = Connection(nodes.streams)
            self._undo.callback(self.connection.close)
            greetings = self.connection.ask_each(settings_by_node(plan, nodes, blueprint.wiring, blueprint.home))
            empty = {path for greeting in greetings.values() for path in greeting.unseeded}
            self.copied = [disk for disk in plan.disks if disk in nodes.unseeded or disk.path in empty]
            self.lessons: Lessons | None = None
            self.warm_up(lessons)
            self._copy_in()
            self._mount_nfs()
        except BaseException:
            self.close()
            raise

    def warm_up(self, lessons: Lessons | None) -> None:
        """For each run. `lessons` are what its jobs imported before, and hear what they import now."""
        self.lessons = lessons
        if lessons:
            self.connection.handlers.append(lessons.on_message)
        for node, request in self._warm_up_requests().items():
            self.connection.tell(node, request)

    def warm_up_for_next_run(self) -> None:
        """Returns when the runtime's templates have imported what this run has shown the jobs to need."""
        if self.lessons and self.lessons.learn() and not self.runtime.is_worth_reusing:
            # One node for each template will do.
            requests = dict({each.slots[0]: (node, each) for node, each in self._warm_up_requests().items()}.values())
            for request in requests.values():
                request.waits = True
            self.connection.ask_each(requests)

    def _warm_up_requests(self) -> dict[str, WarmUp]:
        if not (templates := self.plan.templates):
            return {}
        nodes, lessons = self.plan.nodes, self.lessons.by_job() if self.lessons else {}
        return {
            node: WarmUp(
                argv=list(templates.argv),
                env=templates.variables_of(node),
                cwd="/",
                slots=templates.slots_of(node, nodes),
                count=templates.count,
                lessons=lessons,
            )
            for node in nodes
        }

    def _copy_in(self) -> None:
        nodes = list(self.plan.nodes)
        for disk in self.copied:
            assert disk.seed is not None
            left_out = {*disk.hidden, *self._mounted_inside(disk)}
            copy_folder(self.connection, nodes[:1] if disk.shared else nodes, disk.seed, disk.path, left_out)
        for path in self.blueprint.files:
            copy_entry(self.connection, nodes, os.path.realpath(path), path)

    def _mount_nfs(self) -> None:
        if nfs := self.blueprint.wiring.nfs:
            request = MountNfs(
                folders=[disk.path for disk in self.plan.disks if disk.shared],
                attribute_s=nfs.attribute_seconds,
                missing_s=nfs.missing_seconds,
                locks=nfs.locks,
            )
            for reply in self.connection.ask_all(self.plan.nodes, request).values():
                if reply.refusal:
                    raise NoFuse(reply.refusal, self.runtime.fuse_advice)

    def _mounted_inside(self, disk: Disk) -> list[str]:
        paths = [other.path for other in self.plan.disks] + [path for _, path in self.plan.system.read_only]
        return [os.path.relpath(path, disk.path) for path in paths if is_within(path, disk.path)]

    def reset(self) -> bool:
        """Undoes the last run. False if it changed what cannot be put back, and the cluster is spent."""
        self.connection.handlers.clear()
        return all(reply.is_as_new for reply in self.connection.ask_all(self.plan.nodes, Reset()).values())

    def close(self) -> None:
        with uninterrupted():
            self._undo.close()
