"""Writes a batch job's output files, as Slurm's daemon does, so that they are not any rank's doing."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.slurm import frames
from distlab.protocol.events import GpuWanted, Remark
from distlab.protocol.reports import OutputFilesTunnel

_MODES = {"truncate": "wb", "append": "ab"}


def main() -> None:
    """Each frame's label is "truncate:PATH" or "append:PATH", or "gpu-wanted:CALL" for the history.

    "flush:" is answered with a byte.
    """
    failed: set[str] = set()
    tunnel = channel.open_tunnel(OutputFilesTunnel())
    for label, data in frames.receive(tunnel):
        how, _, path = label.partition(":")
        if how == "flush":
            tunnel.send(b".")
            continue
        if how == "gpu-wanted":
            channel.emit(GpuWanted(call=path))
            continue
        try:
            if not data and not os.path.isdir(folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            with open(path, _MODES[how]) as file:
                file.write(data)
        except OSError as error:
            if path not in failed:
                failed.add(path)
                message = f"the output file {path} was not written ({error.strerror}); pass --shared for its folder"
                channel.emit(Remark(kind="launcher", message=message))
