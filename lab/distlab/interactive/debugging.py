"""Gives the user's terminal to the ranks that stop at a breakpoint, one at a time."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time

from distlab.cluster.tunnel import Tunnel
from distlab.execution.live_run import LiveRun
from distlab.history.progress import Progress
from distlab.history.roster import Process
from distlab.interactive import terminal
from distlab.protocol.reports import DebuggerTunnel
from distlab.report.text import for_log, output_line

# A rank keeps its turn for so long after a command. One that steps into a collective may need the others to go on.
_STEP_S = 1.0
_PROMPTS = (b"(Pdb) ", b"(com) ", b">>> ", b"... ")
_CTRL_C = b"\x03"
_terminal_owner = threading.Lock()


class Debugging:
    """Each stop of a debugger is a tunnel of its own, which closes when the rank runs on."""

    def __init__(self, live: LiveRun, progress: Progress) -> None:
        self._roster = live.context.recorder.history.roster
        self._progress = progress
        self._waiting: list[Tunnel] = []
        self._current: Tunnel | None = None
        self._last_process: str | None = None
        self._holding: contextlib.ExitStack | None = None
        self._screen = -1
        self._size: list[int] = []
        self._keys = self._last_key = self._tail = b""
        self._entered_at = self._left_at = 0.0
        live.context.recorder.on_tunnel.append(self._on_tunnel)
        live.context.recorder.on_output.append(self._on_output)
        live.on_tick.append(self._advance)

    @property
    def is_busy(self) -> bool:
        return bool(self._current or self._waiting or self._holding)

    def _on_tunnel(self, tunnel: Tunnel) -> bool:
        if not isinstance(tunnel.opening, DebuggerTunnel) or not terminal.has_terminal():
            return False
        self._waiting.insert(0 if self._is_next_step(tunnel) else len(self._waiting), tunnel)
        tunnel.on_close = lambda: self._on_close(tunnel)
        return True

    def _is_next_step(self, tunnel: Tunnel) -> bool:
        return (
            isinstance(tunnel.opening, DebuggerTunnel)
            and tunnel.opening.is_stepping
            and tunnel.opening.process == self._last_process
        )

    def _on_close(self, tunnel: Tunnel) -> None:
        if tunnel is self._current:
            self._current, self._left_at = None, time.monotonic()
        else:
            self._waiting.remove(tunnel)

    def _on_output(self, process: Process, lines: list[str]) -> None:
        """What a rank prints between two steps belongs in the session."""
        if self._holding and process.id == self._last_process:
            self._show("".join(f"{output_line(line)}\r\n" for line in lines).encode())

    def _advance(self) -> None:
        is_turn_over = time.monotonic() - self._left_at > _STEP_S
        if self._current:
            self._forward_keys(self._current)
        elif self._waiting and (is_turn_over or self._is_next_step(self._waiting[0])):
            if self._take_terminal():
                self._begin(self._waiting.pop(0))
        elif is_turn_over:
            self.close()

    def _take_terminal(self) -> bool:
        if self._holding is None and _terminal_owner.acquire(blocking=False):
            self._holding = holding = contextlib.ExitStack()
            holding.callback(_terminal_owner.release)
            self._progress.suspend()
            holding.callback(self._progress.resume)
            # Standard output may be a pipe, as under `| tee`.
            self._screen = os.open("/dev/tty", os.O_WRONLY)
            holding.callback(os.close, self._screen)
            holding.enter_context(terminal.raw_keys())
        return self._holding is not None

    def _begin(self, tunnel: Tunnel) -> None:
        if not self._is_next_step(tunnel):
            who = for_log(str(self._roster.actor(tunnel.opening.process)))
            others = f"; {len(self._waiting)} more waiting for a turn" if self._waiting else ""
            self._show(f"\r\n--- {who} is in the debugger. Time limits are paused{others} ---\r\n".encode())
        self._current, self._last_process, self._tail = tunnel, tunnel.opening.process, b""
        self._entered_at, self._size = time.monotonic(), terminal.window_size()
        tunnel.on_data = self._on_data
        tunnel.resize(*self._size)
        tunnel.send(b"\n")

    def _on_data(self, data: bytes) -> None:
        self._show(data)
        self._tail = (self._tail + data)[-16:]
        if self._tail.endswith(_PROMPTS):
            self._entered_at = 0.0

    def _forward_keys(self, tunnel: Tunnel) -> None:
        if (size := terminal.window_size()) != self._size:
            self._size = size
            tunnel.resize(*size)
        if (keys := terminal.typed()) is None:
            raise KeyboardInterrupt
        if _CTRL_C * 2 in self._last_key + keys:
            self._show(b"\r\n")
            raise KeyboardInterrupt
        self._keys, self._last_key = self._keys + keys, (self._last_key + keys)[-1:]
        if _CTRL_C in keys:
            self._keys = self._keys.rpartition(_CTRL_C)[2]
            self._show(b"^C (again to end the run)")
            if isinstance(tunnel.opening, DebuggerTunnel) and tunnel.opening.takes_interrupts:
                tunnel.signal("SIGINT")
        # A line may end this stop, and what was typed ahead would be lost with it. So each waits for its prompt.
        if self._keys and time.monotonic() - self._entered_at > 5 * _STEP_S:
            line = re.split(rb"(?<=[\r\n])", self._keys, maxsplit=1)[0]
            self._keys = self._keys[len(line) :]
            tunnel.send(line)
            if line.endswith((b"\r", b"\n")):
                self._entered_at, self._tail = time.monotonic(), b""

    def _show(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            terminal.write_all(self._screen, data)

    def close(self) -> None:
        """Gives the terminal back."""
        holding, self._holding, self._last_process = self._holding, None, None
        if holding:
            holding.close()
