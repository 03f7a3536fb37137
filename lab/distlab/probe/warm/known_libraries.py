"""Much-used libraries whose imports ask about the process that does them, and why a fork can have them all the same."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from typing import Any


def _mend_lightning(module: Any) -> None:
    """Its two packages share the function, and neither overrules a rank that a `Trainer` has set."""
    vars(module.rank_zero_only).setdefault("rank", module._get_rank() or 0)


def _mend_torchmetrics(module: Any) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


# Each of these asks again in the rank, in this order.
MENDS: dict[str, Callable[[Any], object]] = {
    "lightning_utilities.core.rank_zero": lambda module: vars(module.rank_zero_only).pop("rank", None),
    "lightning.fabric.utilities.rank_zero": _mend_lightning,
    "lightning_fabric.utilities.rank_zero": _mend_lightning,
    "rich": lambda module: setattr(module, "_IMPORT_CWD", os.getcwd()),
    "torchmetrics.utilities.prints": _mend_torchmetrics,
    "transformers.utils.hub": lambda module: setattr(module, "SESSION_ID", uuid.uuid4().hex),
    "urllib3.util.connection": lambda module: setattr(module, "HAS_IPV6", module._has_ipv6("::1")),
}
_OF_THE_RANK = ("reads RANK", "reads LOCAL_RANK", "reads SLURM_PROCID", "reads JSM_NAMESPACE_RANK")
# By module or package, how the deeds begin that do not count against it.
_EXCUSED = {
    "lightning.fabric.utilities.rank_zero": _OF_THE_RANK,
    "lightning_fabric.utilities.rank_zero": _OF_THE_RANK,
    "torchmetrics.utilities.prints": _OF_THE_RANK,
    "transformers.utils.hub": ("draws from os.urandom",),
    "urllib3.util.connection": ("uses the network",),
    # Its links get ids from `random`. The rank's own stream is moved on as far.
    "rich": ("asks for os.getcwd", "draws random numbers"),
    # These two keep the process's id to notice a fork. filelock also tries links out in a temporary folder.
    "filelock": ("asks for os.getpid", "changes files", "draws a seed", "hooks into", "reads /proc/sys", "reads /tmp/"),
    "fsspec": ("asks for os.getpid",),
    # For the text of docstrings.
    "scipy.stats": ("draws from",),
    "transformers.utils.auto_docstring": ("asks for os.getcwd",),
    # To rule out a TPU.
    "transformers.integrations.flex_attention": ("asks for torch.accelerator.current_accelerator",),
    "transformers.masking_utils": ("asks for torch.accelerator.current_accelerator",),
}


def is_excused(module: str, deed: str) -> bool:
    while module and not deed.startswith(_EXCUSED.get(module, ())):
        module = module.rpartition(".")[0]
    return bool(module)
