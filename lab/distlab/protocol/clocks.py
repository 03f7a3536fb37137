"""Events are dated by the monotonic clock, and torch and the kernel stamp some by the wall clock."""

from __future__ import annotations

import time


def wall_clock_lead_ns() -> int:
    """A pause between reading the two clocks only ever adds to this, and would date an event too early."""
    return min(-time.monotonic_ns() + time.time_ns() for _ in range(5))
