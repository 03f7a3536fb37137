"""The probe of `replicas`. Every Python process of a job loads this, and only those with torch load the rest."""

from __future__ import annotations

from distlab.probe.patching import when_imported


def install() -> None:
    when_imported("torch", _follow_weights)


def _follow_weights(_: object) -> None:
    from distlab.probe.training import weights

    weights.install()
