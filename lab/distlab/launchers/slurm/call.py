"""The lab's side of one run of a Slurm program in a node."""

from __future__ import annotations

import marshal
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distlab.cluster.environment import with_probe
from distlab.cluster.tunnel import Tunnel
from distlab.history.roster import Process
from distlab.launchers.base import Layout
from distlab.launchers.slurm.flags import BadFlag, UnsupportedFlag
from distlab.probe.slurm import frames


class Call:
    request: frames.Request

    def __init__(self, tunnel: Tunnel, size: int, caller: Process, serve: Callable[[Call], None]) -> None:
        """`serve` is called once the request, of this size, has arrived."""
        self._tunnel, self._size, self._serve = tunnel, size, serve
        self._received: bytearray | None = bytearray()
        self.caller = caller
        self.signals: list[int] = []
        """Those that the program has got, and that have yet to be acted on."""
        tunnel.on_data = self._on_data

    @property
    def is_open(self) -> bool:
        return self._tunnel.is_open

    def _on_data(self, data: bytes) -> None:
        """First comes the request, and then a byte for each signal."""
        if self._received is None:
            self.signals += data
            return
        self._received += data
        if len(self._received) >= self._size:
            self.request = frames.Request(**marshal.loads(self._received[: self._size]))
            self.signals, self._received = list(self._received[self._size :]), None
            with self.reporting_errors():
                self._serve(self)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BadFlag as error:
            self.complain(f"error: {error}")
            self.exit(1)
        except UnsupportedFlag as error:
            self._end("unsupported", os.fsencode(str(error)))

    def send(self, label: str, data: bytes) -> None:
        if self._tunnel.is_open:
            self._tunnel.send(frames.pack(label, data))

    def print(self, *lines: str) -> None:
        self.send("1", os.fsencode("".join(f"{line}\n" for line in lines)))

    def complain(self, line: str) -> None:
        self.send("2", os.fsencode(f"{self.request.program}: {line}\n"))

    def exit(self, status: int) -> None:
        self._end("exit", b"%d" % status)

    def ask_for_file(self, path: str) -> None:
        """The program calls again, with the file's bytes. No path means its standard input."""
        self._end("read", os.fsencode(path))

    def _end(self, label: str, data: bytes) -> None:
        self.send(label, data)
        self._tunnel.close()

    def exported(self, export: str, layout: Layout, node: str) -> dict[str, str]:
        """The program's variables as `--export` says, with those by which the lab sets up a node swapped."""
        callers, here, there = self.request.env, layout.environment(self.caller.node), layout.environment(node)
        entries = [each.partition("=") for each in export.split(",")]
        names = {name for name, _, _ in entries}
        changed = {name: value for name, value in callers.items() if here.get(name) != value}
        if "ALL" in map(str.upper, names):
            variables = {name: there[name] for name in there if name in callers or name not in here} | changed
        else:
            variables = there | {name: changed[name] for name in changed if name in names or name.startswith("SLURM")}
        variables |= assigned_variables(export)
        # A script that clears its variables must not switch the lab off.
        return with_probe(variables | {name: value for name, value in there.items() if name.startswith("DISTLAB_")})


def assigned_variables(export: str) -> dict[str, str]:
    return dict(each.split("=", 1) for each in export.split(",") if "=" in each[1:])
