"""Every Python process of a job loads this, and only those with torch load the rest."""

from __future__ import annotations

from distlab.probe.patching import when_imported


def install(detail: str, settle_at: list[int]) -> None:
    def follow(_: object) -> None:
        from distlab.probe.resume import holdings

        holdings.install(detail, settle_at)

    when_imported("torch", follow)
