"""The ranks' draws, as the lab hands them to the one process."""

from __future__ import annotations

draws: list[str] = []
"""By rank: compressed, and in base 64."""


def receive(of_ranks: list[str]) -> None:
    draws[:] = of_ranks
