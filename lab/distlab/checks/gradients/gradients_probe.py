"""The probe of `gradients`. In the run itself it only watches. In a variant it does that variant's experiment."""

from __future__ import annotations

import os

from distlab.probe.patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(experiment: dict[str, Any] | None = None) -> None:
    when_imported("torch", _follow_training)
    if experiment:
        from distlab.probe.experiments import one_device, seeding, steady

        # Ranks that draw their own data without a seed must still draw different data.
        seeding.install(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0))
        steady.turn_tf32_off()
        steady.turn_dropout_off()
        steady.freeze_batch_norm()
        if experiment["trials"]:
            one_device.install()
        when_imported("torch", lambda _: _set_up(experiment))


def _follow_training(_: object) -> None:
    from distlab.probe.training import following

    following.install()


def _set_up(settings: dict[str, Any]) -> None:
    from distlab.probe.gradients import experiment

    experiment.install(**settings)
