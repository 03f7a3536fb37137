"""Shrinks a failing trial to the fewest ranks, nodes and conditions that still fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from distlab.trials.trial import ONE_RANK, Shape, Trial

# Most distributed bugs need no more than one of these, and they are the cheapest to try.
_SMALLEST_SHAPES: tuple[Shape, ...] = (ONE_RANK, (2,), (1, 1))


def shrink(trial: Trial, still_fails: Callable[[Trial], bool]) -> Iterator[Trial]:
    """Yields ever smaller trials that fail, until nothing in `smaller` does. No trial is asked about twice."""
    asked: set[Trial] = set()
    while True:
        for candidate in smaller(trial):
            if candidate not in asked:
                asked.add(candidate)
                if still_fails(candidate):
                    trial = candidate
                    yield trial
                    break
        else:
            return


def smaller(trial: Trial) -> Iterator[Trial]:
    """The trials one step down, the boldest steps first."""
    shape, ingredients = trial.shape, trial.ingredients
    candidates = [Trial(each, ingredients) for each in _SMALLEST_SHAPES]
    candidates.append(Trial(shape))
    candidates += [Trial(shape, ingredients[:at] + ingredients[at + 1 :]) for at in range(len(ingredients))]
    candidates += [Trial(each, ingredients) for each in _lesser_shapes(shape) if each]
    return (each for each in candidates if each.size < trial.size)


def _lesser_shapes(shape: Shape) -> Iterator[Shape]:
    yield (1,) * len(shape)
    yield shape[:1]
    yield shape[:2]
    yield shape[: len(shape) // 2]
    yield tuple((count + 1) // 2 for count in shape)
    yield shape[:-1]
    yield tuple(max(count - 1, 1) for count in shape)
    for at in reversed(range(len(shape))):
        yield shape[:at] + ((shape[at] - 1,) if shape[at] > 1 else ()) + shape[at + 1 :]
