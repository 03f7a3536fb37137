"""`accelerate launch`."""

from __future__ import annotations

from distlab.launchers.commands.accelerate_config import AccelerateConfig, read_accelerate_config
from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.files import NamedFiles

SHAPE_OPTIONS = ("num-machines", "num-processes", "machine-rank", "main-process-ip", "gpu-ids", "multi-gpu")


class AccelerateCommand(LaunchCommand):
    names = ("accelerate launch", "accelerate-launch", "python -m accelerate.commands.launch")
    launchers = ("accelerate",)
    switches = (
        *("q", "quiet", "debug", "cpu", "multi-gpu", "same-network", "m", "module", "no-python", "downcast-bf16"),
        *("use-deepspeed", "use-fsdp", "use-megatron-lm", "use-parallelism-config", "enable-cpu-affinity"),
        *("dynamo-use-fullgraph", "dynamo-use-dynamic", "dynamo-use-regional-compilation"),
    )

    def config(self, files: NamedFiles) -> AccelerateConfig:
        name = self.value("config-file")
        return read_accelerate_config(files.path(name), name) if name else AccelerateConfig()

    def asked_shape(self, files: NamedFiles) -> AskedShape:
        config = self.config(files)
        # `accelerate config` writes one machine by default, and the lab is for trying more.
        nodes = self.count("num-machines") or (config.machines if config.machines != 1 else None)
        ranks = self.count("num-processes")
        if ranks is None and config.processes and config.processes > 1:
            # Its count is for its own number of machines.
            is_resized = nodes and nodes != config.machines
            ranks = (
                max(1, config.processes // (config.machines or 1)) * nodes if nodes and is_resized else config.processes
            )
        if nodes and ranks and not self.has("num-machines"):
            # Accelerate rounds down.
            nodes, ranks = (nodes, ranks - ranks % nodes) if ranks >= nodes else (None, ranks)
        # It starts as many ranks on each machine.
        return AskedShape(nodes or (1 if ranks and ranks % 2 else None), ranks=ranks)
