"""Tells what a process did with the batches that it drew: trained on them, evaluated them, or neither.

Loaders are read ahead, so a batch cannot be matched with a call. Instead the batches drawn in a row, and all that
happens up to the next draw, make a turn. A pass was used as most of its turns were.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from distlab.history.training.trainee import Input, Pass, Trainee


@dataclass
class _Turn:
    batches: Counter[Pass] = field(default_factory=Counter)
    last_drawn: Pass | None = None
    calls: int = 0
    began_with_evaluation: bool = False
    backwards: int = 0
    first_backwards: int = 0
    """Those up to its first step."""
    has_stepped: bool = False


@dataclass
class _Tally:
    """Of the turns in which one pass was drawn from."""

    turns: int = 0
    with_calls: int = 0
    with_backwards: int = 0
    has_stepped: bool = False
    last: _Turn = field(default_factory=_Turn)

    def add(self, turn: _Turn) -> None:
        self.turns += 1
        self.with_calls += turn.calls > 0
        self.with_backwards += turn.backwards > 0
        self.has_stepped |= turn.has_stepped
        self.last = turn


class Uses:
    def __init__(self, trainee: Trainee) -> None:
        self._trainee = trainee
        self._turn = _Turn()
        self._tallies: dict[Pass, _Tally] = defaultdict(_Tally)
        self._calls: list[tuple[Input, bool]] = []
        """Those with gradients since the last backward pass, and whether the model was in training mode."""

    def drew(self, of_pass: Pass) -> None:
        if self._turn.calls or self._turn.backwards:
            self._end_turn()
        self._turn.batches[of_pass] += 1
        self._turn.last_drawn = of_pass

    def _end_turn(self) -> None:
        for of_pass in self._turn.batches:
            self._tallies[of_pass].add(self._turn)
        self._turn = _Turn()

    def called(self, given: Input, has_gradients: bool, is_training_mode: bool) -> None:
        if not self._turn.calls and not self._turn.backwards:
            self._turn.began_with_evaluation = not has_gradients and not is_training_mode
        self._turn.calls += 1
        if given.rows and has_gradients:
            self._calls.append((given, is_training_mode))
        elif given.rows:
            self._trainee.evaluated_inputs.append(given)

    def went_backward(self) -> None:
        self._turn.backwards += 1
        self._turn.first_backwards += not self._turn.has_stepped
        # An evaluation that forgot `no_grad` has only its mode to show for it.
        any_in_training_mode = any(mode for _, mode in self._calls)
        for given, mode in self._calls:
            is_trained = mode or not any_in_training_mode
            (self._trainee.trained_inputs if is_trained else self._trainee.evaluated_inputs).append(given)
        self._calls.clear()

    def stepped(self) -> None:
        if self._calls and not self._turn.backwards:
            self.went_backward()  # The job took its gradients from `torch.autograd.grad`.
        self._turn.has_stepped = self._turn.backwards > 0

    def conclude(self) -> None:
        self._trainee.evaluated_inputs.extend(given for given, _ in self._calls)
        self._end_turn()
        for of_pass, tally in self._tallies.items():
            if _was_trained_on(of_pass, tally):
                of_pass.use = "training"
            elif 2 * tally.with_calls >= tally.turns and (tally.turns > 1 or tally.last.last_drawn is of_pass):
                of_pass.use = "evaluation"


def _was_trained_on(of_pass: Pass, tally: _Tally) -> bool:
    if not tally.has_stepped:
        return False
    turn = tally.last
    if tally.turns > 1:
        in_all_but_the_last = tally.with_backwards - (turn.backwards > 0) == tally.turns - 1
        return 2 * tally.with_backwards > tally.turns or in_all_but_the_last
    # Otherwise it was a look at one batch, or a reading of the whole dataset, ahead of the real work.
    is_used_up = turn.batches[of_pass] <= turn.first_backwards or turn.batches[of_pass] == turn.backwards
    return is_used_up and turn.last_drawn is of_pass and not turn.began_with_evaluation
