"""Sets an experiment up, once the job has imported torch."""

from __future__ import annotations

from typing import Any

from distlab.probe.experiments import steady
from distlab.probe.gradients import batches, no_grad_blocks, operations, sketches
from distlab.probe.gradients.keeping import Keeper
from distlab.probe.gradients.serving import Server
from distlab.probe.gradients.stepping import Stepper


def install(
    *, world: int, rounds: int, steps_in_a_round: int, backwards: int, stretch: int, trials: list[dict[str, Any]]
) -> None:
    dealer = Server(trials, backwards, stretch) if trials else Keeper(rounds, backwards, world)
    sketches.install()
    no_grad_blocks.install()
    batches.install(dealer)
    Stepper(dealer, steps_in_a_round, rounds).install()
    operations.install(dealer)
    steady.stay_eager()
