"""Sets up what all the checks of training need: steps, calls, models and what the ranks share."""

from __future__ import annotations

import functools
import os

from distlab.probe.training import calls, journal, models, sharing, steps, wrappers
from distlab.probe.training.hooking import OWNER


@functools.cache
def install() -> None:
    steps.install()
    OWNER.run(_install)


def _install() -> None:
    for part in (calls, wrappers, models, sharing):
        part.install()
    journal.after_leaving += [models.forget, sharing.forget, wrappers.forget]
    os.register_at_fork(after_in_child=models.forget)
