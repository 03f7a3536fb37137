"""Whether a restarted job goes on through its data from where it was."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from distlab.base.words import counted
from distlab.checks.resume.lives import Step
from distlab.checks.resume.passes import Passes, starts_by_loader
from distlab.checks.resume.state import Difference, Ranks

Way = Literal["same", "unseen", "new-order", "one-step-again", "next-pass", "new-pass", "wrong"]
_WINDOW = 3
_KEEP_THE_PLACE = "save the position in the data, and on resuming skip the batches that were used"
_KEEP_THE_ORDER = "seed the shuffle with the epoch, or save its generator's state, and skip the batches already used"


@dataclass
class Course:
    """How the samples went on. The first ways are no fault."""

    way: Way
    difference: Difference | None = None


@dataclass
class Samples:
    expected: Ranks
    """The uninterrupted job's steps, as far as they are known."""
    position: int
    now: Ranks
    passes: Passes
    surplus: int | None
    """How many steps more than the uninterrupted job this one took in all, if both finished."""
    may_repeat_a_step: bool
    """A signal handler can run between a step and the line that counts it."""

    def course(self) -> Course:
        courses = {
            rank: self._of_rank(self.expected[rank], now) for rank, now in self.now.items() if rank in self.expected
        }
        wrong = {rank: each.difference for rank, each in courses.items() if each.difference}
        if wrong:
            first = next(iter(wrong.values()))
            first.ranks = list(wrong)
            return Course("wrong", first)
        # A stage of a pipeline sees no samples.
        return next((each for each in courses.values() if each.way != "unseen"), Course("unseen"))

    def _of_rank(self, expected: list[Step], now: list[Step]) -> Course:
        if not now[0].rows and not now[0].last_drawn:
            return Course("unseen")
        known = min(len(now), len(expected) - self.position)
        same = next((at for at in range(known) if not now[at].has_samples_of(expected[self.position + at])), known)
        if same == known > 0:
            return Course("same")
        due, rest = self.position + max(same, 0), now[max(same, 0) :]
        offsets = [at for at in range(len(expected)) if _agree(rest[:_WINDOW], expected[at : at + _WINDOW])]
        if offsets:
            return self._moved(due, offsets, rest[0])
        if same > 0 or due in self.passes.starts:
            return Course("new-order" if rest[0].of_pass or same > 0 else "unseen")
        return self._reordered(now)

    def _moved(self, due: int, offsets: list[int], step: Step) -> Course:
        passes, is_between_passes = self.passes, due in self.passes.starts
        start, following = passes.start_before(due), passes.start_after(due)
        # Without shuffling, only the job's length tells this pass from the next.
        if not is_between_passes and following in offsets and (start not in offsets or (self.surplus or 0) < 0):
            return Course("next-pass")
        if self.may_repeat_a_step and due - 1 in offsets:
            return Course("one-step-again")
        follows_the_epoch = step.of_pass is not None and "Distributed" in step.of_pass.facts.sampler
        if is_between_passes and 0 in offsets and not follows_the_epoch:
            return Course("new-order")
        offset = start if start in offsets else min(offsets, key=lambda each: (abs(each - due), each))
        later = f"from step {due + 1} on " if due > self.position else ""
        if offset > due:
            text = f"{later}it skips the batches of {_steps(due + 1, offset)}"
            fix = "continue with the first unused batch, and skip batches only in the epoch that is resumed"
        else:
            text = f"{later}it trains again on {passes.describe(offset)}"
            fix = _KEEP_THE_PLACE if step.of_pass else "save the state of the generator that draws the batches"
            if is_between_passes and offset in passes.starts:
                fix = "save the epoch, continue with the next one, and pass that to `set_epoch`"
            elif offset == due - 1:
                text, fix = (
                    f"{later}it trains again on the batch of step {due}",
                    "continue with the step after the saved one",
                )
        cells = f"the batch of step {due + 1}", f"the batch of step {offset + 1}"
        return Course("wrong", Difference("data", text, fix, cells=cells))

    def _reordered(self, now: list[Step]) -> Course:
        """Killed within a pass, it has an order that the job never had."""
        of_pass = now[0].of_pass
        if of_pass is None:
            return Course("unseen")
        if of_pass.facts.drawing == "independent":
            return Course("new-order")
        length, whole = _first_pass_length(now), self.passes.length
        if length is None or whole is None:
            # The job was stopped within the pass, so only its samples tell whether it meant to go on with it.
            has_skipped = len(now[0].drawn) > len(next(iter(self.expected.values()))[0].drawn)
            if not has_skipped and not _is_a_replay(self.expected, self.position, self.now, self.passes):
                return Course("new-pass")
        elif length >= whole:
            return Course("new-pass")
        difference = repeats_within_the_pass(self.expected, self.position, self.now, self.passes)
        return Course("wrong", difference) if difference else Course("new-order")


def _agree(now: list[Step], then: list[Step]) -> bool:
    return bool(then) and all(one.has_samples_of(other) for one, other in zip(now, then, strict=False))


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _first_pass_length(steps: list[Step]) -> int | None:
    starts, first = starts_by_loader(steps), steps[0].of_pass
    return starts[1] if starts[1:] else len(steps) if first and first.is_finished else None


def repeats_within_the_pass(past: Ranks, position: int, now: Ranks, passes: Passes) -> Difference | None:
    """The samples that the rest of a pass shares with its beginning. Loaders read ahead, so the edges are left out."""
    start = passes.start_before(position)
    used = {sample for steps in past.values() for each in steps[start : position - 1] for sample in each.drawn}
    again, batch = set[int](), 0
    for steps in now.values():
        batch += len(steps[0].last_drawn)
        rest = [each for each in steps if each.of_pass is steps[0].of_pass]
        again |= used.intersection([*steps[0].last_drawn, *(sample for each in rest[1:] for sample in each.drawn)])
    if len(again) <= max(len(now), batch // 2) or _share_indices(past, start, position):
        return None
    text = f"it trains again on at least {counted(len(again), 'sample')} already used in this epoch, and misses others"
    return Difference(
        "data", text, _KEEP_THE_ORDER, cells=("each sample once per epoch", f"{len(again)} samples twice")
    )


def _share_indices(past: Ranks, start: int, position: int) -> bool:
    """Then ranks have datasets of their own, or draw with replacement, and a repeat proves nothing."""
    counts: dict[int, int] = defaultdict(int)
    for steps in past.values():
        for sample in (sample for each in steps[start:position] for sample in each.drawn):
            counts[sample] += 1
    return sum(counts.values()) > len(counts) + len(past)


def _used(past: Ranks, position: int, passes: Passes) -> set[int]:
    return {
        x for steps in past.values() for each in steps[passes.start_before(position) : position] for x in each.drawn
    }


def _first_samples(now: Ranks) -> set[int]:
    return {sample for steps in now.values() for sample in steps[0].last_drawn}


def _is_a_replay(past: Ranks, position: int, now: Ranks, passes: Passes) -> bool:
    """A new pass has some of the used samples in any batch, and nothing else only by a rare chance."""
    used, first, of_pass = _used(past, position, passes), _first_samples(now), next(iter(now.values()))[0].of_pass
    size = (of_pass.facts.size if of_pass else None) or 2 * len(used) or 1
    return first <= used and (len(used) / size) ** len(first) < 0.001


def resized_course(past: Ranks, position: int, now: Ranks, passes: Passes) -> Course:
    """Batches are cut elsewhere, so only a pass's samples as a whole can be compared."""
    if next(iter(now.values()))[0].of_pass is None or position in passes.starts:
        return Course("unseen")
    if _is_a_replay(past, position, now, passes) and (found := repeats_within_the_pass(past, position, now, passes)):
        found.fix = "save the position in the data in samples, not batches: the global batch size has changed"
        return Course("wrong", found)
    return Course("unseen" if _first_samples(now) & _used(past, position, passes) else "same")
