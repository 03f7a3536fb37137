"""The lab's side of a marked test: it hands each rank the call, takes its outcome, and says when it may leave."""

from __future__ import annotations

import json
import pickle
from pathlib import Path

from distlab.cluster.copying import copy_entry, copy_folder
from distlab.cluster.tunnel import Tunnel
from distlab.execution.live_run import LiveRun
from distlab.history.history import History
from distlab.protocol.events import Event, Listened
from distlab.protocol.reports import MarkedTestTunnel
from distlab.protocol.requests import FindListeners, RunHelper
from distlab.pytest_plugin.marked.messages import GO, LEAVE, Group, PackedCall, RankOutcome

# How long the other ranks get to reach their own end once one has failed or skipped.
_GRACE_S = 1.0
_REMOVE = "import shutil, sys; [shutil.rmtree(each, ignore_errors=True) for each in sys.argv[1:]]"


class RankCoordinator:
    def __init__(self, call: PackedCall, folders_to_copy: list[Path], joins: bool, backend: str | None) -> None:
        self.outcomes: dict[int, RankOutcome] = {}
        self.history = History()
        self._call, self._joins, self._backend = call, joins, backend
        self._ports: set[int] = set()
        self._held: dict[Tunnel, int] = {}
        """Ranks that wait to hear GO, with their port. One that dialled too soon would sleep half a second first."""
        self._folders_to_copy = folders_to_copy
        self._processes: dict[int, str] = {}
        self._lingering: list[Tunnel] = []
        self._upset_at: float | None = None
        self._has_released = False

    def attach(self, live: LiveRun) -> None:
        self._live, recorder = live, live.context.recorder
        self.history = recorder.history
        self._world = sum(live.context.scenario.ranks_by_node(live.context.scenario.main_job).values())
        has_gpus = live.context.gpus.mode != "none"
        group = Group(self._backend or ("cpu:gloo,cuda:nccl" if has_gpus else "gloo"), has_gpus)
        self._request = pickle.dumps((self._call, group if self._joins else None), 5)
        recorder.on_tunnel.append(self._on_tunnel)
        recorder.on_event.append(self._on_event)
        live.on_tick += [self._let_ranks_join, self._let_ranks_leave]
        first = live.context.cluster.plan.nodes[0]
        for folder in self._folders_to_copy:
            copy_entry(live.context.connection, [first], str(folder), str(folder))
            copy_folder(live.context.connection, [first], str(folder), str(folder), ())
        if self._folders_to_copy:
            # An agent answers in order, so any answer shows that the files are there.
            live.context.connection.ask(first, FindListeners(job=live.context.scenario.main_job))

    def take_back_folders(self, live: LiveRun) -> None:
        """A cluster that is used again undoes what its ranks wrote, and knows nothing of these."""
        plan = live.context.cluster.plan
        if self._folders_to_copy and live.context.cluster.runtime.is_worth_reusing:
            argv = [plan.system.python, "-I", "-S", "-c", _REMOVE, *map(str, self._folders_to_copy)]
            live.context.connection.ask(plan.nodes[0], RunHelper(argv=argv, env=dict(plan.system.variables), cwd="/"))

    def _on_tunnel(self, tunnel: Tunnel) -> bool:
        if not isinstance(opening := tunnel.opening, MarkedTestTunnel):
            return False
        rank, received = opening.rank, bytearray()

        def on_data(data: bytes) -> None:
            received.extend(data)
            if received.endswith(b"\n"):
                is_late = self._has_released or self._has_lost_rank()
                outcome = self.outcomes[rank] = RankOutcome(**json.loads(received) | {"is_late": is_late})
                received.clear()
                # A second outcome is that of a teardown or a thread that failed.
                self._lingering.append(tunnel)
                if outcome.kind != "passed" and self._upset_at is None:
                    self._upset_at = self._live.context.recorder.now()
                self._let_ranks_leave()

        # A rank that torchrun has restarted begins afresh.
        self.outcomes.pop(rank, None)
        self._processes[rank] = opening.process
        tunnel.on_data = on_data
        tunnel.send(self._request)
        if self._joins and opening.port:
            self._held[tunnel] = opening.port
            self._let_ranks_join()
        return True

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Listened):
            self._ports.add(event.port)
            self._let_ranks_join()

    def _let_ranks_join(self) -> None:
        # If rank 0 will never listen, the others must wait where the lab can tell that they are stuck.
        is_hopeless = self._held and (0 in self.outcomes or self._has_lost_rank())
        for tunnel in [each for each, port in self._held.items() if is_hopeless or port in self._ports]:
            del self._held[tunnel]
            tunnel.send(GO)

    def _let_ranks_leave(self) -> None:
        if self._lingering and not self._live.context.is_paused and self._is_no_use_waiting():
            self._has_released = True
            has_passed = [each.kind for each in self.outcomes.values()] == ["passed"] * self._world
            while self._lingering:
                tunnel = self._lingering.pop()
                tunnel.send(GO if has_passed else LEAVE)

    def _has_lost_rank(self) -> bool:
        return any(rank.exit for rank in self.history.ranks_of(self._live.context.scenario.main_job))

    def _is_no_use_waiting(self) -> bool:
        if self._upset_at is not None and self._live.context.recorder.now() - self._upset_at > _GRACE_S:
            return True
        if self._has_lost_rank():
            return True
        # Ranks that are stuck may be waiting for those that have returned, which only their leaving shows.
        busy = [self._processes.get(rank, "") for rank in range(self._world) if rank not in self.outcomes]
        return all(self._live.stalls.waited_s(process) >= self._live.context.scenario.hang_after for process in busy)
