"""What a rank optimizes for a moment and then drops. Other ranks hold no copy of it."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from distlab.history.training.trainee import Model, Trainee


def copies_beside_the_model(trainee: Trainee) -> set[Model]:
    """Made again and again for an inner loop, or once to try learning rates."""
    copies: set[Model] = set()
    if len({model.signature for model in trainee.models}) > 1:
        for models in _by_architecture(trainee):
            last_start = max(each.looks[0].step for each in models)
            replaced = {each.signature for each in models if each.last_step <= last_start}
            copies.update(each for each in models if each.signature in replaced)
    return copies


def fitted_to_samples(trainee: Trainee) -> set[Model]:
    """Made afresh for each batch: an adversarial input, a latent code, or a small model of one image."""
    fresh = {
        model
        for models in _by_architecture(trainee)
        for old, new in pairwise(models)
        if old.last_step <= new.looks[0].step and old.looks[-1].digests != new.looks[0].digests
        for model in (old, new)
    }
    draws = sorted({step for each in trainee.passes for step in each.batch_steps}) if fresh else []
    return {model for model in fresh if model.is_loose or _lives_for_one_draw(model, draws)}


def _lives_for_one_draw(model: Model, draws: list[int]) -> bool:
    first = model.looks[0].step
    after = bisect_right(draws, first)
    return after > 0 and draws[after - 1] == first and (after == len(draws) or draws[after] >= model.last_step)


def _by_architecture(trainee: Trainee) -> Iterable[list[Model]]:
    alike: dict[object, list[Model]] = defaultdict(list)
    for model in (each for each in trainee.models if each.looks):
        alike[model.architecture].append(model)
    return alike.values()
