"""`torchrun`."""

from __future__ import annotations

from collections.abc import Callable

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.host_files import Slots

# They are for one node of the user's own cluster.
_PLACEMENT = ("nnodes", "nproc-per-node", "node-rank", "standalone", "master-addr", "rdzv-endpoint", "local-addr")


class TorchrunCommand(LaunchCommand):
    names = ("torchrun", "python -m torch.distributed.run")
    launchers = ("torchrun",)
    switches = ("standalone", "m", "module", "no-python", "run-path", "virtual-local-rank")

    def asked_shape(self, read_hosts: Callable[[str], Slots]) -> AskedShape:
        return AskedShape(1 if self.has("standalone") else self.count("nnodes"), self.count("nproc-per-node"))

    def fitted_options(self, nodes: int) -> dict[str, str | bool]:
        options = {x.name: True if x.value is None else x.value for x in self.options if x.name not in _PLACEMENT}
        fewest, colon, _ = (self.value("nnodes") or "").partition(":")
        if colon and fewest.isdecimal():
            options["nnodes"] = f"{min(int(fewest), nodes)}:{nodes}"
        return options
