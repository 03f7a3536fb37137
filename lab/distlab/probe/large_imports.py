"""Rests the garbage collector while torch is imported, which takes a fifth off the import and changes no result."""

from __future__ import annotations

import gc

from distlab.probe.patching import while_imported

# Each makes some 100,000 objects that last, and the collector would go through all of them again and again.
_MODULES = ("torch", "torch._dynamo")


class _CollectorAtRest:
    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        if self._was_enabled:
            # The job's own young garbage goes now, as it would have in the import's first moments.
            gc.collect(1)
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if not self._was_enabled:
            return
        if not gc.get_freeze_count():
            # This moves them to the oldest generation without a look at any.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def install() -> None:
    for name in _MODULES:
        while_imported(name, _CollectorAtRest())
