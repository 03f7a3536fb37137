"""Takes in what the agents send, stores it, and passes it on to those who listen."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from itertools import compress

from distlab.cluster.connection import Connection
from distlab.cluster.tunnel import Tunnel
from distlab.execution.bulk_data import BulkStore
from distlab.execution.echoes import Echoes
from distlab.execution.logs import Logs
from distlab.execution.secrets import Secrets
from distlab.history import unstored
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.progress import Progress
from distlab.history.records import to_record
from distlab.history.roster import Process
from distlab.protocol import events
from distlab.protocol.events import Event, EvidenceLost, LabTrouble, Remark
from distlab.protocol.gradients import UNSTORED
from distlab.protocol.message import Message
from distlab.protocol.reports import (
    BulkData,
    FilesOpened,
    Output,
    Stepped,
    TunnelClosed,
    TunnelData,
    TunnelOpened,
    Waiting,
)

MAX_EVENTS = 400_000
MAX_OUTPUT_BYTES = 8 << 30
# However full the history is, a kind may have so many events. So a flood of one kind costs no other its evidence.
EVENTS_OF_ANY_KIND = 20_000
MAX_COLLECTIVES = MAX_MESSAGES = 100_000
# Past the limit these are dropped, as are the events of checks. The rest are needed to follow the jobs to their end.
_PLENTIFUL = (
    events.FileChanged,
    events.FileKept,
    events.Dialled,
    events.Bound,
    events.Recorded,
    events.Collective,
    events.CollectivesFolded,
    events.Exchanged,
    events.FileLocked,
    events.FileRead,
)
_FLUSH_EVERY_S = 0.5
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, folder: RunFolder, secrets: Secrets, progress: Progress) -> None:
        self.history = History()
        """What happened, with no secret masked."""
        self.secrets = secrets
        self.progress = progress
        self.logs = Logs(folder, self.history.roster)
        self._echoes = Echoes()
        self._data = BulkStore(folder, secrets, self.add)
        self._file = folder.history_file.open("w", encoding="ascii")
        self._began = self._flushed_at = time.monotonic()
        self.clock_leads: dict[str, float] = {}
        """How far each node's monotonic clock was ahead of the lab's at the start."""
        self.own_correction = 0.0
        """How far the lab's clock has since fallen behind the first node's."""
        self._output_bytes = 0
        self._counts = Counter[type[Event]]()
        self._said: set[object] = set()
        self._tunnels: dict[tuple[str, int], Tunnel] = {}
        self.on_event: list[Callable[[Event], None]] = []
        self.on_output: list[Callable[[Process, list[str]], None]] = []
        self.on_bytes: list[Callable[[Process, bytes, bool], None]] = []
        """Each gets output once, as it was written, and whether it is known to be stderr."""
        self.on_partial_line: list[Callable[[Process, list[str]], None]] = []
        self.on_waiting: list[Callable[[Waiting], None]] = []
        self.on_stepped: list[Callable[[Stepped], None]] = []
        self.on_tunnel: list[Callable[[Tunnel], bool]] = []
        """Each is offered a new tunnel, until one takes it."""

    def now(self) -> float:
        return time.monotonic() - self._began

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        connection.handlers.append(self._on_message)

    def lead_of(self, node: str) -> float:
        """How far a node's monotonic clock was ahead of the run's at the start."""
        return self.clock_leads.get(node, 0.0) + self._began

    def add(self, event: Event) -> None:
        """Records an event of the lab's own, as of now."""
        event.time = self._own_time()
        self._record(event)

    def _own_time(self) -> float:
        return self.now() + self.own_correction

    def _record(self, event: Event) -> None:
        is_plentiful = isinstance(event, _PLENTIFUL) or event.TAG not in events.KINDS
        is_wanted = self._has_room_for(type(event)) if is_plentiful else not self._is_a_repeat(event)
        if not is_wanted:
            return
        self.history.add(event)
        shown = self.secrets.mask_event(event)
        line = _to_json(to_record(shown))
        self._file.write(line + "\n")
        if not is_plentiful:
            _log.debug("%.300s", line)
            if isinstance(event, events.Joining | events.Exited):
                self.logs.release(event.process)
        self.progress.event(shown, self.history)
        for listener in self.on_event:
            listener(event)

    def _is_a_repeat(self, event: Event) -> bool:
        """Every rank tends to have the same trouble."""
        if isinstance(event, EvidenceLost):
            gist: object = (*event.evidence, event.cause, event.probe)
        elif isinstance(event, Remark | LabTrouble):
            gist = event.message if isinstance(event, Remark) else (event.check, event.reason)
        else:
            return False
        is_said = gist in self._said
        self._said.add(gist)
        return is_said

    def _has_room_for(self, kind: type[Event]) -> bool:
        self._counts[kind] += 1
        if kind is events.Collective and self._counts[kind] > MAX_COLLECTIVES:
            limit = f"{MAX_COLLECTIVES:,} collectives"
        elif kind is events.Exchanged and self._counts[kind] > MAX_MESSAGES:
            limit = f"{MAX_MESSAGES:,} messages"
        elif len(self.history.events) >= MAX_EVENTS and self._counts[kind] > EVENTS_OF_ANY_KIND:
            limit = f"{MAX_EVENTS:,} events"
        else:
            return True
        detail = f"the run passed the limit of {limit}, so not every {kind.TAG} was kept; shorten it with --until"
        self.add(EvidenceLost(evidence=[kind.TAG], cause="limit", detail=detail))
        return False

    def _on_message(self, node: str, message: Message) -> bool:
        match message:
            case Event():
                message.time = self._runs_time(node, message.time) if message.time else self._own_time()
                self._record(message)
            case FilesOpened():
                self._on_files_opened(node, message)
            case Output():
                self._on_output(message)
            case Waiting():
                for listener in self.on_waiting:
                    listener(message)
            case Stepped():
                for follower in self.on_stepped:
                    follower(message)
            case BulkData() if message.name.startswith(UNSTORED):
                unstored.hold(self.history, message)
            case BulkData():
                self._data.add(message, self.lead_of(node))
            case TunnelOpened():
                tunnel = self._tunnels[node, message.tunnel] = Tunnel(self._connection, node, message)
                if not any(take(tunnel) for take in self.on_tunnel):
                    tunnel.close()
            case TunnelData():
                self._tunnels[node, message.tunnel].on_data(message.payload)
            case TunnelClosed():
                tunnel = self._tunnels.pop((node, message.tunnel))
                tunnel.is_open = False
                tunnel.on_close()
            case _:
                return False
        return True

    def _runs_time(self, node: str, nodes_time: float) -> float:
        uncorrected = nodes_time - self.lead_of(node)
        return round(uncorrected + self.history.drift.correction(node, uncorrected), 6)

    def _on_files_opened(self, node: str, batch: FilesOpened) -> None:
        for when, path, how, size, thread, stack in batch.files:
            event = events.FileChanged(time=self._runs_time(node, when), process=batch.process, path=path, how=how)
            event.existed, event.size, event.thread, event.stack = size is not None, size or 0, thread, stack
            self._record(event)

    def _on_output(self, output: Output) -> None:
        process, data = self.history.roster.processes[output.process], output.payload
        lines = data.decode(errors="replace").splitlines()
        if output.is_partial:
            for listener in self.on_partial_line:
                listener(process, lines)
            return
        masked = self.secrets.mask_bytes(data)
        self._output_bytes += len(data)
        if self._output_bytes > MAX_OUTPUT_BYTES:
            detail = f"the jobs printed more than the limit of {MAX_OUTPUT_BYTES >> 30} GB"
            self.add(EvidenceLost(evidence=[Output.TAG], cause="limit", detail=detail))
        else:
            self.logs.write(process, masked, as_printed=data)
            for copy in [] if output.is_relayed else self.on_bytes:
                copy(process, data, output.is_error)
        shown = lines if masked is data else masked.decode(errors="replace").splitlines()
        if not all(are_new := self._echoes.are_new(process, lines)):
            lines, shown = list(compress(lines, are_new)), list(compress(shown, are_new))
        self.progress.output(self.history.roster.actor(process.id), shown)
        for listener in self.on_output:
            listener(process, lines)

    def flush_if_due(self) -> None:
        """Keeps the run folder current, for those who follow it and for a lab that is killed."""
        if time.monotonic() - self._flushed_at > _FLUSH_EVERY_S:
            self._flushed_at = time.monotonic()
            self._file.flush()
            self.logs.flush()

    def close(self) -> None:
        try:
            self.logs.close()
            if not self._file.closed:
                self.add(events.RunEnded())
        finally:
            self._file.close()
