"""The probe of `evaluation`. Every Python process of a job loads this, and only those with torch load the rest."""

from __future__ import annotations

from distlab.checks.training import data_probe
from distlab.probe.patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(experiment: dict[str, Any] | None = None) -> None:
    data_probe.install()
    when_imported("torch", _follow_results)
    if experiment is not None:
        from distlab.probe.experiments import seeding, steady

        steady.stay_eager()
        steady.turn_tf32_off()
        seeding.install()
        steady.turn_dropout_off()
        steady.freeze_batch_norm()
        when_imported("torch", lambda _: _begin(**experiment))


def _follow_results(_: object) -> None:
    from distlab.probe.evaluation import loggers, publishing, text

    for part in (publishing, text, loggers):
        part.install()


def _begin(cut_sizes: list[int], cut_after: int, **settings: Any) -> None:
    from distlab.probe.evaluation import experiment, short_passes

    experiment.install(**settings)
    if cut_sizes:
        short_passes.install(cut_sizes, cut_after)
