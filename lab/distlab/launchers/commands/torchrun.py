"""`torchrun`."""

from __future__ import annotations

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.files import NamedFiles

# They are for one node of the user's own cluster.
_PLACEMENT = ("nnodes", "nproc-per-node", "node-rank", "standalone", "master-addr", "rdzv-endpoint", "local-addr")


class TorchrunCommand(LaunchCommand):
    names = ("torchrun", "python -m torch.distributed.run", "python -m torch.distributed.launch")
    launchers = ("torchrun",)
    switches = ("standalone", "m", "module", "no-python", "run-path", "virtual-local-rank", "use-env")

    @property
    def passes_local_rank(self) -> bool:
        """Its forerunner gives each rank `--local-rank=N` as its first argument."""
        return self.program[-1] == "torch.distributed.launch" and not self.has("use-env")

    def asked_shape(self, files: NamedFiles) -> AskedShape:
        return AskedShape(1 if self.has("standalone") else self.count("nnodes"), self.count("nproc-per-node"))

    def resized(self, nodes: int, ranks_per_node: int) -> list[str]:
        own = self.words_without(("nnodes", "nproc-per-node"))
        return [*self.program, f"--nnodes={nodes}", f"--nproc-per-node={ranks_per_node}", *own, *self.rest]

    def fitted_options(self, nodes: int) -> dict[str, str | bool]:
        options = {x.name: True if x.value is None else x.value for x in self.options if x.name not in _PLACEMENT}
        options.pop("use-env", None)
        fewest, colon, _ = (self.value("nnodes") or "").partition(":")
        if colon and fewest.isdecimal():
            options["nnodes"] = f"{min(int(fewest), nodes)}:{nodes}"
        return options
