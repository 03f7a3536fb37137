"""The time that an audit has for its runs."""

from __future__ import annotations

import math
import time


class OutOfBudget(BaseException):
    """Ends a run that is then thrown away. Like Ctrl-C, it is no error that a run should report."""


class Budget:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._began = time.monotonic()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    def require_some(self) -> None:
        if self.spent_s > self.seconds:
            raise OutOfBudget
