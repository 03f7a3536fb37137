"""`accelerate launch`."""

from __future__ import annotations

from collections.abc import Callable

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.host_files import Slots

SHAPE_OPTIONS = ("num-machines", "num-processes", "machine-rank", "main-process-ip", "gpu-ids", "multi-gpu")


class AccelerateCommand(LaunchCommand):
    names = ("accelerate launch", "accelerate-launch", "python -m accelerate.commands.launch")
    launchers = ("accelerate",)
    switches = (
        *("q", "quiet", "debug", "cpu", "multi-gpu", "same-network", "m", "module", "no-python", "downcast-bf16"),
        *("use-deepspeed", "use-fsdp", "use-megatron-lm", "use-parallelism-config", "enable-cpu-affinity"),
        *("dynamo-use-fullgraph", "dynamo-use-dynamic", "dynamo-use-regional-compilation"),
    )

    def asked_shape(self, read_hosts: Callable[[str], Slots]) -> AskedShape:
        nodes, ranks = self.count("num-machines"), self.count("num-processes")
        # It starts as many ranks on each machine.
        return AskedShape(nodes or (1 if ranks and ranks % 2 else None), ranks=ranks)
