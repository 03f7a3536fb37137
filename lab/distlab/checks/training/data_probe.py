"""The probe of `data`. Every Python process of a job loads this, and only those with torch load the rest."""

from __future__ import annotations

import functools

from distlab.probe.patching import when_imported


def install() -> None:
    when_imported("torch", _follow_data)


@functools.cache  # `evaluation` installs it too.
def _follow_data(_: object) -> None:
    from distlab.probe.training import following, inputs, loaders

    following.install()
    loaders.install()
    inputs.install()
