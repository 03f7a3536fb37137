"""An agent's stream, over the WebSocket of an `exec`."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoResult
from typing import Any

import websocket
from kubernetes.stream import ws_client

from distlab.base.errors import LabError
from distlab.runtimes.base import NodeLost
from distlab.runtimes.kubernetes.api import PATIENCE_S, Api, Refused
from distlab.runtimes.sockets import WRITE_PATIENCE_S

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_FRAME_BYTES = 1 << 18
# A load balancer drops a connection that is idle.
_PING_EVERY_S = 10
_ERRORS = (OSError, ValueError, websocket.WebSocketException)


class _SharedSocket:
    """Lets one thread read a TLS socket while another writes to it, which OpenSSL alone does not."""

    def __init__(self, connection: socket.socket, on_idle: Callable[[], None]) -> None:
        self._socket, self._on_idle, self._lock = connection, on_idle, threading.Lock()
        connection.setblocking(False)

    def gettimeout(self) -> None:
        return None

    def recv(self, size: int) -> bytes:
        while True:
            with self._lock, contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                return self._socket.recv(size)
            if not self._wait(selectors.EVENT_READ, _PING_EVERY_S):
                self._on_idle()

    def send(self, data: bytes) -> int:
        while True:
            with self._lock, contextlib.suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                return self._socket.send(data)
            if not self._wait(selectors.EVENT_WRITE, WRITE_PATIENCE_S):
                raise _Deaf

    def _wait(self, event: int, seconds: float) -> bool:
        with selectors.DefaultSelector() as waiter:
            waiter.register(self._socket, event)
            return bool(waiter.select(seconds))

    def hang_up(self) -> None:
        """It wakes the threads that wait. TLS's own shutdown would leave them reading its records as data."""
        with self._lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            self._socket.close()


class _Deaf(Exception):
    """Not an OSError, which the WebSocket library would take for its own."""


class ExecStream:
    def __init__(self, api: Api, pod: str, container: str, command: list[str], why_lost: Callable[[], str]) -> None:
        """`why_lost` is asked once the stream has ended by itself."""
        url = api.url(f"pods/{pod}/exec", container=container, command=command, stdin=1, stdout=1, stderr=1)
        self._web = _open(api, "ws" + url.removeprefix("http"))
        self._socket = self._web.sock = _SharedSocket(self._web.sock, self._ping)
        self._why_lost = why_lost
        self._is_closed = False
        self._writing = threading.Lock()
        self.errors = ""
        """The end of what the pod has printed there."""
        self.status = ""
        """The server's last word, such as why the command did not start."""

    def _ping(self) -> None:
        # The reader must never wait for a writer, who keeps the connection busy anyway.
        if self._writing.acquire(blocking=False):
            try:
                self._web.ping()
            finally:
                self._writing.release()

    def receive(self) -> bytes:
        """The next of the pod's output. Empty at the end."""
        with contextlib.suppress(*_ERRORS, _Deaf):
            while (frame := self._web.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                channel, data = frame[1][:1], frame[1][1:]
                if channel == bytes([_STDOUT]) and data:
                    return bytes(data)
                if channel == bytes([_STDERR]):
                    self.errors = (self.errors + data.decode(errors="replace"))[-2000:]
                elif channel == bytes([_STATUS]):
                    self.status += data.decode(errors="replace")
        return b""

    def read(self) -> bytes:
        if (data := self.receive()) or self._is_closed:
            return data
        raise NodeLost(self._why_lost())

    def write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _FRAME_BYTES):
                with self._writing:
                    self._web.send_binary(bytes([_STDIN]) + data[start : start + _FRAME_BYTES])
        except _Deaf:
            raise TimeoutError(f"took nothing from the lab for {WRITE_PATIENCE_S} s") from None
        except _ERRORS as error:
            raise ConnectionError(str(error)) from None

    def break_off(self) -> None:
        """Its reader is told that the node is lost."""
        self._socket.hang_up()

    def close(self) -> None:
        self._is_closed = True
        self._socket.close()


def _open(api: Api, url: str) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return _handshake(api, url)
        except websocket.WebSocketBadStatusException as error:
            failure: LabError = Refused(error.status_code, error.resp_body or b"")
            if error.status_code < 500 and error.status_code != 429:
                raise failure from None
        except _ERRORS as error:
            failure = LabError(f"no stream to a pod could be opened through {api.settings.host}: {error}")
        if time.monotonic() > deadline:
            raise failure
        time.sleep(0.5)


def _handshake(api: Api, url: str) -> Any:
    """On a thread, since the client gives it no time limit."""
    opened = Future[Any]()
    headers = api.credentials() | {"sec-websocket-protocol": "v5.channel.k8s.io,v4.channel.k8s.io"}

    def connect() -> None:
        try:
            opened.set_result(ws_client.create_websocket(api.settings, url, headers))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=connect, name="distlab exec", daemon=True).start()
    try:
        return opened.result(PATIENCE_S)
    except NoResult:
        raise TimeoutError("timed out") from None
