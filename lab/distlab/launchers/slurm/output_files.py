"""The files that `--output` and `--error` name."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping

from distlab.cluster.node_settings import user_name
from distlab.cluster.tunnel import Tunnel
from distlab.launchers.slurm.flags import Flags
from distlab.probe.slurm import frames

Sink = Callable[[bytes], None]
Sinks = tuple[Sink, Sink]
"""Where a process's stdout and stderr go, besides its log. Both are one object if they go to one place."""

_NO_ARRAY = 4294967294
_WIDEST_NUMBER = 10


def file_name(pattern: str, variables: Mapping[str, str]) -> str:
    """Fills in Slurm's filename pattern, from the variables of the task or the script."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step = variables["SLURM_JOB_ID"], variables.get("SLURM_STEP_ID")
    numbers = {
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", str(_NO_ARRAY)),
        "j": job,
        "n": variables["SLURM_NODEID"],
        "t": variables["SLURM_PROCID"],
    }
    names = {"%": "%", "N": variables["SLURMD_NODENAME"], "u": user_name(), "x": variables["SLURM_JOB_NAME"]}
    names |= {"J": f"{job}.{step}" if step else job, "s": step or "batch"}

    def fill(match: re.Match[str]) -> str:
        if match[2] in numbers:
            return numbers[match[2]].zfill(min(int(match[1] or 0), _WIDEST_NUMBER))
        return names.get(match[2], match[0])

    return re.sub(r"%(\d{0,4})(.)", fill, pattern)


def file_path(pattern: str, variables: Mapping[str, str], cwd: str) -> str:
    return posixpath.normpath(posixpath.join(cwd, file_name(pattern, variables)))


def discard(_: bytes) -> None:
    pass


def labelled(sinks: Sinks, number: int) -> Sinks:
    """`--label` puts the task's number before each line."""

    def labelling(sink: Sink) -> Sink:
        return lambda data: sink(b"".join(b"%d: %s" % (number, line) for line in data.splitlines(keepends=True)))

    output = labelling(sinks[0])
    return output, output if sinks[0] is sinks[1] else labelling(sinks[1])


class OutputFiles:
    """Has the writer, a process on the first node, write them."""

    def __init__(self) -> None:
        self.writer: Tunnel | None = None
        self._flushes_asked = self._flushes_done = 0

    def attach(self, writer: Tunnel) -> None:
        self.writer, writer.on_data = writer, self._on_flushed
        self._flushes_done = self._flushes_asked

    def _on_flushed(self, data: bytes) -> None:
        self._flushes_done += len(data)

    def flush(self) -> Callable[[], bool]:
        """Returns a test of whether all output so far is in its files."""
        self._flushes_asked = asked = self._flushes_asked + 1
        self._send("flush", "", b"")
        return lambda: self._flushes_done >= asked or not (self.writer and self.writer.is_open)

    def sinks(
        self, flags: Flags, variables: Mapping[str, str], cwd: str, default: Sinks, opened: dict[str, Sink]
    ) -> Sinks:
        """Opens what the flags name, unless it is among those `opened`. Without `--error`, it follows `--output`."""

        def sink(flag: str) -> Sink | None:
            if not flags.get(flag) or flags[flag] in ("all", "-"):
                return None
            path = file_path(flags[flag], variables, cwd)
            if flags[flag] == "none" or path == "/dev/null":
                return discard
            if path not in opened:
                self._send("append" if flags.get("open-mode", "t")[0] in "aA" else "truncate", path, b"")
                opened[path] = lambda data: self._send("append", path, data)
            return opened[path]

        output = sink("output")
        return output or default[0], sink("error") or output or default[1]

    def _send(self, how: str, path: str, data: bytes) -> None:
        if self.writer and self.writer.is_open:
            self.writer.send(frames.pack(f"{how}:{path}", data))

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None
