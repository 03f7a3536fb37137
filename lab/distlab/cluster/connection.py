"""Requests to the agents, and their messages, all handled on the thread that asks."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from distlab.base.errors import LabError
from distlab.protocol import wire
from distlab.runtimes.base import Stream

_SILENCE_S = 180
# Bounded, so that agents wait for a lab that is behind, and its memory does not grow.
_BATCHES_IN_FLIGHT = 64


class Connection:
    def __init__(self, streams: dict[str, Stream]) -> None:
        self._streams = streams
        self._inbox: queue.Queue[tuple[str, list[tuple[wire.Message, bytes]]]] = queue.Queue(_BATCHES_IN_FLIGHT)
        self._serials = itertools.count()
        self._on_reply: dict[int, Callable[[wire.Message], None]] = {}
        self._write_lock = threading.Lock()
        self._is_closed = False
        self._deafness: str | None = None
        self.on_message: Callable[[str, wire.Message, bytes], None] = lambda *_: None
        """Must not wait for a reply itself."""
        for node in streams:
            threading.Thread(target=self._receive, args=(node,), name=f"distlab {node}", daemon=True).start()

    def _receive(self, node: str) -> None:
        decoder = wire.Decoder()
        try:
            while data := self._streams[node].read():
                self._deliver(node, list(decoder.feed(data)))
        except ValueError:
            self._deliver(node, [({"crash": "its messages were garbled"}, b"")])
        self._deliver(node, [({"crash": "it was killed, or its runtime went away"}, b"")])

    def _deliver(self, node: str, batch: list[tuple[wire.Message, bytes]]) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                self._inbox.put((node, batch), timeout=0.2)
                return

    def close(self) -> None:
        self._is_closed = True

    def tell(
        self,
        node: str,
        request: str,
        payload: bytes = b"",
        /,
        then: Callable[[wire.Message], None] | None = None,
        **fields: Any,
    ) -> None:
        """Sends a request without waiting. Any thread may call this."""
        message = {"request": request, **fields}
        if then is not None:
            message["id"] = serial = next(self._serials)
            self._on_reply[serial] = then
        # If the agent has died, its last message or its silence says so better than this error would.
        with self._write_lock, contextlib.suppress(OSError):
            try:
                if self._deafness is None:
                    self._streams[node].write(wire.encode(message, payload))
            except TimeoutError as error:
                self._deafness = f"the agent of {node} {error}"

    def ask(self, node: str, request: str, payload: bytes = b"", /, **fields: Any) -> wire.Message:
        return self.ask_each(request, {node: fields}, payload)[node]

    def ask_all(self, nodes: Iterable[str], request: str, /, **fields: Any) -> dict[str, wire.Message]:
        return self.ask_each(request, dict.fromkeys(nodes, fields))

    def ask_each(
        self, request: str, fields: dict[str, dict[str, Any]], payload: bytes = b""
    ) -> dict[str, wire.Message]:
        """Asks several nodes at once, and handles all else that arrives until they have replied."""
        replies: dict[str, wire.Message] = {}
        for node, own in fields.items():
            self.tell(node, request, payload, then=lambda reply, node=node: replies.update({node: reply}), **own)  # type: ignore[misc]
        heard_at = time.monotonic()
        while len(replies) < len(fields):
            if self.pump(1):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _SILENCE_S:
                silent = ", ".join(sorted(fields.keys() - replies.keys()))
                raise LabError(f"the agent of {silent} did not answer `{request}` for {_SILENCE_S} s")
        return replies

    def pump(self, timeout_s: float) -> bool:
        """Handles the messages that have arrived, waiting so long for the first. Raises if an agent died."""
        if self._deafness:
            raise LabError(self._deafness)
        for handled in range(_BATCHES_IN_FLIGHT):
            try:
                node, batch = self._inbox.get(block=not handled, timeout=timeout_s)
            except queue.Empty:
                return bool(handled)
            for message, payload in batch:
                if "crash" in message:
                    raise LabError(f"the agent of {node} died: {message['crash']}")
                if "reply" in message:
                    self._on_reply.pop(message["reply"])(message)
                else:
                    self.on_message(node, message, payload)
        return True
