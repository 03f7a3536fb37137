"""How far each node's clock has drifted from the run's, where nodes are on several machines."""

from __future__ import annotations

from bisect import bisect_right

from distlab.protocol.events import ClockMoved

SLEW_S = 0.5
"""A correction is spread over this time, so that no two events of one node change places."""


class Drift:
    def __init__(self) -> None:
        self._times: dict[str, list[float]] = {}
        self._corrections: dict[str, list[float]] = {}

    def add(self, move: ClockMoved) -> None:
        times, corrections = self._times.setdefault(move.on, []), self._corrections.setdefault(move.on, [])
        start = max([move.start, *times[-1:]])
        corrections += [corrections[-1] if corrections else 0.0, move.correction]
        times += [start, start + max(SLEW_S, 2 * abs(corrections[-1] - corrections[-2]))]

    def correction(self, node: str, time: float) -> float:
        times = self._times.get(node)
        if not times or time <= times[0]:
            return 0.0
        index, corrections = bisect_right(times, time), self._corrections[node]
        if index == len(times):
            return corrections[-1]
        share = (time - times[index - 1]) / (times[index] - times[index - 1])
        return corrections[index - 1] + share * (corrections[index] - corrections[index - 1])

    def after(self, node: str, time: float, seconds: float) -> float:
        """The run's time once so many seconds have passed on a node's own clock since another of the run's times."""
        if node not in self._times:
            return time + seconds
        uncorrected = time
        for _ in range(3):
            uncorrected = time - self.correction(node, uncorrected)
        return uncorrected + seconds + self.correction(node, uncorrected + seconds)
