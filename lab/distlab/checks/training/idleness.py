"""One reason for all three checks of training, where a job does nothing that any of them looks at."""

from __future__ import annotations

from distlab.history.history import History
from distlab.protocol.events import DataStored, Joined, Joining, Rendezvous
from distlab.protocol.training import DATA_NAME

_NO_TORCH = "no rank joined a torch.distributed group or took a step of a torch.optim optimizer"


def uses_torch_distributed(history: History) -> bool:
    by_jax = {each.process for each in history.of(Joined) if each.backend == "jax"}
    return bool(history.of(Rendezvous)) or any(each.process not in by_jax for each in history.of(Joining))


def common_reason(history: History) -> str | None:
    """Checks with the same reason are named on one line."""
    is_training_followed = not {"data", "replicas"}.isdisjoint(history.run.checks)
    has_trained = any(each.name == DATA_NAME for each in history.of(DataStored))
    return _NO_TORCH if is_training_followed and not has_trained and not uses_torch_distributed(history) else None
