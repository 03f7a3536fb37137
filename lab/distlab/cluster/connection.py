"""Requests to the agents, and their messages, all handled on the thread that asks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from distlab.base.errors import LabError
from distlab.protocol import reports, requests, wire
from distlab.protocol.events import EvidenceLost
from distlab.protocol.message import BadMessage, Message, build
from distlab.protocol.reports import Crashed
from distlab.protocol.requests import LookAtJob, Poll, Reply, Request, SomeReply
from distlab.runtimes.base import NodeLost, Stream
from distlab.scenario.model.registry import installed_checks

SILENCE_S = 180.0
# Bounded, so that agents wait for a lab that is behind, and its memory does not grow.
_BATCHES_IN_FLIGHT = 64
# The others may hold the caller's variables or files.
_LOGGED_FIELDS = ("job", "signal", "roots", "path", "tunnel", "rules", "watched", "is_warm")

Handler = Callable[[str, Message], bool]
"""Gets a node's name and its message, and says whether it took it. It must not wait for a reply."""

_log = logging.getLogger(__name__)


class Connection:
    def __init__(self, streams: dict[str, Stream]) -> None:
        self._streams = streams
        self._kinds: dict[str, type[Message]] = {**installed_checks().events, **reports.KINDS, **requests.REPLIES}
        self._inbox: queue.Queue[tuple[str, list[Message]]] = queue.Queue(_BATCHES_IN_FLIGHT)
        self._serials = itertools.count()
        self._on_reply: dict[int, Callable[[Any], object]] = {}
        self._heard_at: dict[str, float] = {}
        self._write_lock = threading.Lock()
        self._is_closed = False
        self._deafness: str | None = None
        self.handlers: list[Handler] = []
        """Each event and report is offered to these, the newest first, until one takes it."""
        for node in streams:
            threading.Thread(target=self._receive, args=(node,), name=f"distlab {node}", daemon=True).start()

    def _receive(self, node: str) -> None:
        decoder = wire.Decoder()
        try:
            while data := self._streams[node].read():
                self._deliver(node, [self._build(tag, fields) for tag, fields in decoder.feed(data)])
        except NodeLost as error:
            self._deliver(node, [Crashed(reason=str(error), is_lost=True)])
        except (ValueError, TypeError):
            self._deliver(node, [Crashed(reason="its messages were garbled")])
        self._deliver(node, [Crashed(reason="it was killed, or its runtime went away")])

    def _build(self, tag: str, fields: dict[str, Any]) -> Message:
        try:
            return build(self._kinds, tag, fields)
        except BadMessage as error:
            detail, process = f"an event could not be read: {error}", fields.get("process")
            return EvidenceLost(
                time=fields.get("time", 0.0), evidence=[tag], cause="malformed", detail=detail, process=process
            )

    def _deliver(self, node: str, batch: list[Message]) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                self._inbox.put((node, batch), timeout=0.2)
                return

    def close(self) -> None:
        self._is_closed = True

    @contextlib.contextmanager
    def handling(self, handler: Handler) -> Iterator[None]:
        self.handlers.append(handler)
        try:
            yield
        finally:
            self.handlers.remove(handler)

    def tell(self, node: str, request: Request[SomeReply], then: Callable[[SomeReply], object] | None = None) -> None:
        """Sends a request without waiting. Any thread may call this."""
        if then is not None:
            request = request.copy()
            request.serial = serial = next(self._serials)
            self._on_reply[serial] = then
        if _log.isEnabledFor(logging.DEBUG) and not isinstance(request, Poll | LookAtJob):
            shown = {name: getattr(request, name) for name in ("serial", *_LOGGED_FIELDS) if name in request.FIELDS}
            _log.debug("to %s: %s %s", node, request.TAG, shown)
        # If the agent has died, its last message or its silence says so better than this error would.
        with self._write_lock, contextlib.suppress(OSError):
            try:
                if self._deafness is None:
                    self._streams[node].write(wire.encode(request))
            except TimeoutError as error:
                self._deafness = f"the agent of {node} {error}"

    def ask(self, node: str, request: Request[SomeReply]) -> SomeReply:
        return self.ask_each({node: request})[node]

    def ask_all(self, nodes: Iterable[str], request: Request[SomeReply]) -> dict[str, SomeReply]:
        return self.ask_each(dict.fromkeys(nodes, request))

    def ask_each(self, by_node: Mapping[str, Request[SomeReply]]) -> dict[str, SomeReply]:
        """Asks several nodes at once, and handles all else that arrives until they have replied."""
        replies: dict[str, SomeReply] = {}
        for node, request in by_node.items():
            self.tell(node, request, then=partial(replies.__setitem__, node))
        self._heard_at |= dict.fromkeys(by_node, time.monotonic())
        while awaited := sorted(by_node.keys() - replies.keys()):
            # Each has its own clock: that another node talks says nothing of this one.
            if silent := [node for node in awaited if time.monotonic() - self._heard_at[node] > SILENCE_S]:
                what = by_node[silent[0]].TAG
                raise LabError(f"the agent of {', '.join(silent)} did not answer `{what}` for {SILENCE_S:g} s")
            self.pump(min(1, SILENCE_S))
        return replies

    def pump(self, timeout_s: float) -> None:
        """Handles the messages that have arrived, waiting so long for the first. Raises if an agent died."""
        if self._deafness:
            raise LabError(self._deafness)
        for handled in range(_BATCHES_IN_FLIGHT):
            try:
                node, batch = self._inbox.get(block=not handled, timeout=timeout_s)
            except queue.Empty:
                return
            for message in batch:
                self._handle(node, message)
            self._heard_at[node] = time.monotonic()

    def _handle(self, node: str, message: Message) -> None:
        if isinstance(message, Crashed):
            raise (
                NodeLost(message.reason) if message.is_lost else LabError(f"the agent of {node} died: {message.reason}")
            )
        if isinstance(message, Reply):
            _log.debug("from %s: %s to %s", node, message.TAG, message.serial)
            self._on_reply.pop(message.serial)(message)
            return
        for handler in reversed(self.handlers):
            if handler(node, message):
                return
