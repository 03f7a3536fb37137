"""`deepspeed`."""

from __future__ import annotations

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.files import NamedFiles

_HOST_FILE = ("hostfile", "H")
_PER_NODE = ("num-gpus", "num-accelerators")
_INCLUDE, _EXCLUDE = ("include", "i"), ("exclude", "e")
SHAPE_OPTIONS = (*_HOST_FILE, *_PER_NODE, *_INCLUDE, *_EXCLUDE, "num-nodes", "node-rank", "master-addr")


class DeepSpeedCommand(LaunchCommand):
    names = ("deepspeed", "ds", "python -m deepspeed.launcher.runner")
    launchers = ("head", "deepspeed")
    switches = (
        *("module", "no-python", "no-local-rank", "no-ssh", "no-ssh-check", "force-multi", "save-pid"),
        *("bind-cores-to-rank", "q", "quiet"),
    )

    @property
    def launcher(self) -> str:
        return "deepspeed" if self.has("no-ssh") else "head"

    def asked_shape(self, files: NamedFiles) -> AskedShape:
        slots = files.hosts(self.value(*_HOST_FILE))
        if included := _filter(self.value(*_INCLUDE)):
            slots = {host: count or slots.get(host) for host, count in included.items()}
        for host, count in _filter(self.value(*_EXCLUDE)).items():
            if left := max(0, (slots.pop(host, None) or 0) - count) * bool(count):
                slots[host] = left
        return AskedShape(self.count("num-nodes"), self.count(*_PER_NODE), hosts=slots)

    def fitted(self, host_file: str, *more: str) -> list[str]:
        own = self.words_without((*SHAPE_OPTIONS, "no-ssh", "bind-cores-to-rank", "bind-core-list"))
        return [*self.program, "--hostfile", host_file, *more, *own, *self.rest]


def _filter(text: str | None) -> dict[str, int]:
    """How many slots of each host `a:0,1@b` names, with 0 for all."""
    entries = (entry.partition(":") for entry in text.split("@")) if text and "$" not in text else ()
    return {host: len(slots.split(",")) if slots else 0 for host, _, slots in entries}
