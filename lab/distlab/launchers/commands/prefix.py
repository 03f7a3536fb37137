"""What people type in front of a launcher, as in `OMP_NUM_THREADS=1 uv run torchrun`."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING

from distlab.launchers.commands.own_hosts import LOOPBACK
from distlab.protocol.variables import expand_variables
from distlab.scenario.model.commands import is_assignment

if TYPE_CHECKING:
    from distlab.launchers.base import Layout

# The nodes have the caller's Python environment already, and no terminal to lose.
_WRAPPERS = (["env"], ["exec"], ["nohup"], ["time"], ["uv", "run"], ["poetry", "run"], ["pixi", "run"], ["pdm", "run"])
# They are about one node of the user's own cluster.
_PLACEMENT = ("MASTER_ADDR", "NODE_RANK", "NNODES", "NPROC_PER_NODE")


def split_prefix(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that a command sets in front of its program, and the words from that program on."""
    variables: dict[str, str] = {}
    while len(argv) > 1:
        words = [posixpath.basename(argv[0]), argv[1]]
        if is_assignment(argv[0]):
            name, _, value = argv[0].partition("=")
            variables[name], argv = value, argv[1:]
        elif length := next((len(each) for each in _WRAPPERS if words[: len(each)] == each and argv[len(each) :]), 0):
            argv = argv[length:]
        else:
            break
    return variables, argv


def variables_on(node: str, typed: dict[str, str], layout: Layout) -> dict[str, str]:
    """Those of a command that the lab has taken apart. The lab gives each node its own GPUs."""
    shape = layout.shape_variables(node)
    own = {name: expand_variables(value, layout.environment(node) | shape) for name, value in typed.items()}
    own.pop("CUDA_VISIBLE_DEVICES", None)
    # A master on the loopback is a bug to show.
    return own | {name: shape[name] for name in _PLACEMENT if name in own and not LOOPBACK.fullmatch(own[name])}
