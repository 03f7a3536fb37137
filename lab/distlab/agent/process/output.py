"""Carries each process's output to the lab, in whole lines."""

from __future__ import annotations

import os

from distlab.agent.loop import Loop
from distlab.agent.process.output_copy import OutputCopy
from distlab.agent.process.table import NodeProcess
from distlab.protocol.pipes import ERROR_PIPE_MODE, pipe_mode
from distlab.protocol.reports import Output

_LONGEST_LINE = 1 << 16
_PARTIAL_LINE_WAIT_S = 0.5
_LAST_LINES, _LAST_BYTES = 30, 6000


class _Pipe:
    def __init__(self, fd: int, process: NodeProcess, is_error: bool, copy: OutputCopy | None) -> None:
        self.fd = fd
        self.process = process
        self.is_error = is_error
        self.copy = copy
        self.partial = b""
        self.tail = b""
        self.reads = 0


class OutputPipes:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._pipes: dict[NodeProcess, list[_Pipe]] = {}
        self._copies: dict[tuple[NodeProcess, bool], OutputCopy] = {}
        """For a process's stdout or stderr, and those of its descendants."""

    def adopt(self, fd: int, process: NodeProcess) -> None:
        """Takes the reading end of a pipe, whose text is the process's from now on."""
        self._adopt(fd, process, pipe_mode(fd) == ERROR_PIPE_MODE)

    def adopt_with_copy(self, fd: int, destination: int, is_error: bool, process: NodeProcess) -> None:
        """The same for a stream that a launcher or `ssh` was reading, and still gets."""
        key = process, is_error
        copy = self._copies[key] = OutputCopy(self._loop, destination, lambda: self._copies.pop(key, None))
        # The process may yet move to another pipe.
        copy.hold()
        process.on_exit.append(lambda _: copy.release())
        self._adopt(fd, process, is_error)

    def _adopt(self, fd: int, process: NodeProcess, is_error: bool) -> None:
        copies = (self._copies.get((each, is_error)) for each in process.lineage())
        pipe = _Pipe(fd, process, is_error, next(filter(None, copies), None))
        if pipe.copy:
            pipe.copy.hold()
        self.drain(process)
        os.set_blocking(fd, False)
        self._pipes.setdefault(process, []).append(pipe)
        self._loop.watch(fd, lambda: self._read(pipe))

    def drain(self, process: NodeProcess) -> None:
        """Sends what a process and its ancestors have written so far, and keeps its last lines."""
        for owner in reversed(list(process.lineage())):
            for pipe in self._pipes.get(owner, []):
                self._read(pipe)

    def finish(self, process: NodeProcess) -> None:
        self.drain(process)
        pipes = self._pipes.get(process, [])
        for pipe in pipes:
            self._send(pipe, len(pipe.partial))
        text = b"".join(pipe.tail for pipe in pipes).decode(errors="replace")
        # When torch aborts, pages of C++ frames follow the reason.
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("frame #")]
        process.last_output = lines[-_LAST_LINES:]
        if all(pipe.fd < 0 for pipe in pipes):
            self._pipes.pop(process, None)

    def _read(self, pipe: _Pipe) -> None:
        if pipe.fd < 0:
            return
        try:
            data = os.read(pipe.fd, 1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""  # That is how a terminal ends.
        if not data:
            self._send(pipe, len(pipe.partial))
            self._loop.forget(pipe.fd)
            os.close(pipe.fd)
            pipe.fd = -1
            if pipe.copy:
                pipe.copy.release()
            return
        pipe.reads += 1
        pipe.tail = (pipe.tail + data[-_LAST_BYTES:])[-_LAST_BYTES:]
        pipe.partial += data
        end = max(pipe.partial.rfind(b"\n"), pipe.partial.rfind(b"\r", 0, -1)) + 1
        self._send(pipe, end if len(pipe.partial) - end < _LONGEST_LINE else len(pipe.partial))
        if pipe.copy:
            pipe.copy.write(data)
        if pipe.partial:
            reads = pipe.reads
            # A prompt or a progress bar ends no line, and a trigger may be waiting for it.
            self._loop.later(_PARTIAL_LINE_WAIT_S, lambda: self._show_partial(pipe, reads))

    def _show_partial(self, pipe: _Pipe, reads: int) -> None:
        if pipe.reads == reads and pipe.partial:
            self._loop.send(Output(process=pipe.process.id, payload=pipe.partial, is_partial=True))

    def _send(self, pipe: _Pipe, size: int) -> None:
        if size:
            self._loop.send(
                Output(
                    process=pipe.process.id,
                    payload=pipe.partial[:size],
                    is_error=pipe.is_error,
                    is_relayed=pipe.copy is not None,
                )
            )
            pipe.partial = pipe.partial[size:]
