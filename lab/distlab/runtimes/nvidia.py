"""The NVIDIA GPUs of a machine, as nvidia-smi describes them."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError

DEVICE_FOLDER = Path("/dev")
# Only this form of the query gives the number of a GPU's device file, which need not be its index.
QUERY = ("nvidia-smi", "-q", "-x")
_CONTROL_FILES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_PATIENCE_S = 60


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    model: str
    handles: tuple[str, ...] = ()
    """What a runtime needs in order to give it to a node: device files, or the engine's name for it."""


def parse_report(report: str) -> list[tuple[Gpu, str]]:
    """Each whole GPU and the number of its device file. One that is split by MIG cannot run NCCL."""
    from xml.etree import ElementTree

    try:
        # Warnings may come before the document and after it.
        root = ElementTree.fromstring(report[report.index("<nvidia_smi_log") : report.rindex(">") + 1])
    except (ValueError, ElementTree.ParseError):
        raise LabError(f"nvidia-smi said: {' '.join(report.split())[:200] or 'nothing'}") from None
    return [
        (Gpu(index, gpu.findtext("uuid", ""), gpu.findtext("product_name", "GPU")), gpu.findtext("minor_number", ""))
        for index, gpu in enumerate(root.findall("gpu"))
        if gpu.findtext("mig_mode/current_mig") != "Enabled"
    ]


def has_driver(caller: Caller) -> bool:
    return caller.which(QUERY[0]) is not None


@cache
def _ask(program: str) -> str:
    try:
        done = subprocess.run([program, *QUERY[1:]], capture_output=True, stdin=subprocess.DEVNULL, timeout=_PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LabError(f"nvidia-smi does not run: {error}") from None
    return (done.stdout or done.stderr).decode(errors="replace")


def local_gpus(caller: Caller) -> list[Gpu]:
    """This machine's GPUs, with their device files. Raises LabError if it has a driver that cannot be used."""
    if (program := caller.which(QUERY[0])) is None:
        return []
    found = parse_report(_ask(program))
    control = [str(DEVICE_FOLDER / name) for name in _CONTROL_FILES if (DEVICE_FOLDER / name).exists()]
    gpus = []
    for gpu, minor in found:
        for needed in (f"nvidia{minor}", *_CONTROL_FILES[:2]):
            if not os.path.exists(DEVICE_FOLDER / needed):
                # The driver makes nvidia-uvm when CUDA is first used, which it cannot do from inside a node.
                cure = "run `nvidia-modprobe -u -c 0`" if minor.isdecimal() else "give the nodes an `image`"
                raise LabError(f"GPU {gpu.index} lacks the device file {DEVICE_FOLDER / needed}; {cure}")
        gpus.append(Gpu(gpu.index, gpu.uuid, gpu.model, (str(DEVICE_FOLDER / f"nvidia{minor}"), *control)))
    return gpus
