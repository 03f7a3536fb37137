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


class Uses:
    def __init__(self, trainee: Trainee) -> None:
        self._trainee = trainee
        self._turn = _Turn()
        self._turns: dict[Pass, list[_Turn]] = defaultdict(list)
        self._calls: list[tuple[Input, bool]] = []
        """Those with gradients since the last backward pass, and whether the model was in training mode."""

    def drew(self, of_pass: Pass) -> None:
        if self._turn.calls or self._turn.backwards:
            self._turn = _Turn()
        if of_pass not in self._turn.batches:
            self._turns[of_pass].append(self._turn)
        self._turn.batches[of_pass] += 1
        self._turn.last_drawn = of_pass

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
        self._trainee.evaluated_inputs += [given for given, _ in self._calls]
        for of_pass, turns in self._turns.items():
            if _was_trained_on(of_pass, turns):
                of_pass.use = "training"
            elif 2 * sum(turn.calls > 0 for turn in turns) >= len(turns) and (
                len(turns) > 1 or turns[0].last_drawn is of_pass
            ):
                of_pass.use = "evaluation"


def _was_trained_on(of_pass: Pass, turns: list[_Turn]) -> bool:
    if not any(turn.has_stepped for turn in turns):
        return False
    if len(turns) > 1:
        return 2 * sum(turn.backwards > 0 for turn in turns) > len(turns) or all(t.backwards for t in turns[:-1])
    # Otherwise it was a look at one batch, or a reading of the whole dataset, ahead of the real work.
    (turn,) = turns
    is_used_up = turn.batches[of_pass] <= turn.first_backwards or turn.batches[of_pass] == turn.backwards
    return is_used_up and turn.last_drawn is of_pass and not turn.began_with_evaluation
