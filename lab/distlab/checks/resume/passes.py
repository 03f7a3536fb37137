"""Where the passes over the data begin, counted in steps taken."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

from distlab.checks.resume.lives import Life, Step

_FEW_REPEATS = 0.1


@dataclass
class Passes:
    starts: list[int]

    @classmethod
    def of(cls, life: Life) -> Passes:
        steps = life.lead
        if not any(each.of_pass for each in steps):
            return cls(_starts_by_rows(life))
        last = steps[-1].of_pass
        return cls([*starts_by_loader(steps), *([len(steps)] if last and last.is_finished else [])])

    @property
    def length(self) -> int | None:
        return self.starts[1] if len(self.starts) > 1 else None

    def start_before(self, position: int) -> int:
        return self.starts[bisect_right(self.starts, position) - 1]

    def start_after(self, position: int) -> int | None:
        return next((each for each in self.starts if each > position), None)

    def describe(self, position: int) -> str:
        """The batch that follows so many steps."""
        number, start = bisect_right(self.starts, position), self.start_before(position)
        if position == 0:
            return "its first batches"
        return f"epoch {number} (counting from 1)" if position == start else f"the batches from step {position + 1} on"


def starts_by_loader(steps: list[Step]) -> list[int]:
    return [0, *(at for at in range(1, len(steps)) if steps[at].of_pass is not steps[at - 1].of_pass)]


def _starts_by_rows(life: Life) -> list[int]:
    """Without a loader, a pass is over when the rows come again. Draws with replacement have no passes."""
    starts, seen = [0], set[int]()
    for at, step in enumerate(life.lead):
        if step.held.optimizer != life.lead[0].held.optimizer:
            continue
        rows = {row for steps in life.steps.values() for each in steps[at : at + 1] for row in each.rows}
        repeats = len(rows & seen)
        if 2 * repeats > len(rows):
            starts.append(at)
            seen = set()
        elif repeats > _FEW_REPEATS * len(rows):
            return [0]
        seen |= rows
    return starts
