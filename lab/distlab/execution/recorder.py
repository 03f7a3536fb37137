"""Takes in what the agents send, stores it, and passes it on to those who listen."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

from distlab.cluster.connection import Connection
from distlab.cluster.tunnel import Tunnel
from distlab.execution.logs import Logs
from distlab.execution.secrets import Secrets
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.progress import Progress
from distlab.history.roster import Process
from distlab.protocol import events
from distlab.protocol.events import Event, LabTrouble, Remark
from distlab.protocol.wire import Message

MAX_EVENTS = 400_000
MAX_COLLECTIVES = 100_000
MAX_OUTPUT_BYTES = 8 << 30
# Past the limit, these are dropped. The rest are needed to follow the jobs to their end.
_PLENTIFUL = (
    events.FileChanged,
    events.FileKept,
    events.Dialled,
    events.Bound,
    events.Recorded,
    events.ReplicaDigest,
)
_FLUSH_EVERY_S = 0.5


class Recorder:
    def __init__(self, folder: RunFolder, secrets: Secrets, progress: Progress) -> None:
        self.history = History()
        self.secrets = secrets
        self.progress = progress
        self.logs = Logs(folder, self.history.roster)
        self._file = folder.history_file.open("w", encoding="ascii")
        self._began = self._flushed_at = time.monotonic()
        self._clock_offset = 0.0
        self._output_bytes = self._collectives = 0
        self._said: set[str] = set()
        self._tunnels: dict[tuple[str, int], Tunnel] = {}
        self.on_event: list[Callable[[Event], None]] = []
        self.on_output: list[Callable[[Process, list[str]], None]] = []
        self.on_bytes: list[Callable[[Process, bytes, bool], None]] = []
        """Each gets output as it was written, and whether it is known to be stderr."""
        self.on_partial_line: list[Callable[[Process, list[str]], None]] = []
        self.on_waiting: Callable[[str, str | None], None] = lambda *_: None
        self.on_file: Callable[[str, Message, bytes], None] = lambda *_: None
        self.on_tunnel: list[Callable[[Tunnel], bool]] = []
        """Each is offered a new tunnel, until one takes it."""

    def now(self) -> float:
        return time.monotonic() - self._began

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        connection.on_message = self._on_message

    def align_clock(self, asked_at: float, nodes_clock: float) -> None:
        """An engine on another machine has another clock, which is read once and assumed to keep pace."""
        if not asked_at <= nodes_clock <= time.monotonic():
            self._clock_offset = nodes_clock - (asked_at + time.monotonic()) / 2

    def add(self, event: Event) -> None:
        """Records an event of the lab's own, as of now."""
        event.time = self.now()
        masked = events.from_record(self.secrets.mask(events.to_record(event))) if self.secrets.longest else None
        self._record(masked or event)

    def _record(self, event: Event) -> None:
        if isinstance(event, Remark | LabTrouble):
            text = event.message if isinstance(event, Remark) else event.reason
            if text in self._said:
                return
            self._said.add(text)
        elif len(self.history.events) >= MAX_EVENTS and isinstance(event, _PLENTIFUL):
            self.add(LabTrouble(reason=f"the run passed the limit of {MAX_EVENTS:,} events; shorten it with --until"))
            return
        self.history.add(event)
        self._file.write(json.dumps(events.to_record(event), separators=(",", ":")) + "\n")
        if isinstance(event, events.Joining | events.Exited):
            self.logs.release(event.process)
        self.progress.event(event, self.history)
        for listener in self.on_event:
            listener(event)

    def _on_message(self, node: str, message: Message, payload: bytes) -> None:
        if "output" in message:
            self._on_output(message, self.secrets.mask_bytes(payload))
        elif "tunnel" in message:
            self._on_tunnel(node, message, payload)
        elif "file" in message:
            self.on_file(node, message, payload)
        elif message["event"] == "waiting":
            self.on_waiting(message["process"], message["token"])
        elif message["event"] == "collectives":
            # They are only evidence, so a long run may go on without them.
            self._collectives += len(message["calls"])
            for call in message["calls"] if self._collectives <= MAX_COLLECTIVES else []:
                self._on_record({"event": "collective", "process": message["process"], **call})
        else:
            self._on_record(message)

    def _on_record(self, record: Message) -> None:
        record["time"] = round(record["time"] - self._clock_offset - self._began, 6)
        if event := events.from_record(self.secrets.mask(record)):
            self._record(event)

    def _on_output(self, message: Message, data: bytes) -> None:
        process = self.history.roster.processes[message["output"]]
        lines = data.decode(errors="replace").splitlines()
        if message.get("partial"):
            for listener in self.on_partial_line:
                listener(process, lines)
            return
        self._output_bytes += len(data)
        if self._output_bytes > MAX_OUTPUT_BYTES:
            self.add(LabTrouble(reason=f"the jobs printed more than the limit of {MAX_OUTPUT_BYTES >> 30} GB"))
        else:
            self.logs.write(process, data)
            for copy in self.on_bytes:
                copy(process, data, bool(message.get("is_error")))
        self.progress.output(self.history.roster.actor(process.id), lines)
        for listener in self.on_output:
            listener(process, lines)

    def _on_tunnel(self, node: str, message: Message, data: bytes) -> None:
        key = (node, message["tunnel"])
        if "opened" in message:
            tunnel = self._tunnels[key] = Tunnel(self._connection, node, message["tunnel"], message["opened"])
            if not any(take(tunnel) for take in self.on_tunnel):
                tunnel.close()
        elif message.get("closed"):
            tunnel = self._tunnels.pop(key)
            tunnel.is_open = False
            tunnel.on_close()
        else:
            self._tunnels[key].on_data(data)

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
