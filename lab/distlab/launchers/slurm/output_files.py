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
        "A": job,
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


def discard(_: bytes) -> None:
    pass


class OutputFiles:
    """Has the writer, a process on the script's node, write them."""

    def __init__(self) -> None:
        self.writer: Tunnel | None = None

    def sinks(
        self, flags: Flags, variables: Mapping[str, str], cwd: str, default: Sinks, opened: dict[str, Sink]
    ) -> Sinks:
        """Opens what the flags name, unless it is among those `opened`. Without `--error`, it follows `--output`."""

        def sink(flag: str) -> Sink | None:
            if not flags.get(flag) or flags[flag] in ("all", "-"):
                return None
            path = posixpath.normpath(posixpath.join(cwd, file_name(flags[flag], variables)))
            if flags[flag] == "none" or path == "/dev/null":
                return discard
            if path not in opened:
                self._send(flags.get("open-mode", "truncate"), path, b"")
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
