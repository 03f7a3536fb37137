"""Sets an experiment up, once the job has imported torch."""

from __future__ import annotations

from typing import Any

import torch

from distlab.probe.gradients import batches, operations, sketches
from distlab.probe.gradients.keeping import Keeper
from distlab.probe.gradients.serving import Server
from distlab.probe.gradients.stepping import Stepper
from distlab.probe.patching import when_imported


def install(
    *, world: int, rounds: int, steps_in_a_round: int, backwards: int, stretch: int, trials: list[dict[str, Any]]
) -> None:
    dealer = Server(trials, backwards, stretch) if trials else Keeper(rounds, backwards, world)
    sketches.install()
    batches.install(dealer)
    Stepper(dealer, steps_in_a_round, rounds).install()
    operations.install(dealer)
    when_imported("torch._dynamo", _stay_eager)


def _stay_eager(dynamo: Any) -> None:
    """Compiled code would pass by the probe, and compiling takes longer than the whole experiment."""
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        dynamo.config.disable = True
