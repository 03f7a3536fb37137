"""Sets each life of a restarted job against the one before it, and against the uninterrupted run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from distlab.checks.resume import saves as checkpoints
from distlab.checks.resume import state
from distlab.checks.resume.lives import Life, Step
from distlab.checks.resume.passes import Passes
from distlab.checks.resume.samples import Course, Samples, resized_course
from distlab.checks.resume.saves import Save
from distlab.checks.resume.schedule import have_one_schedule, length_difference, rate_difference
from distlab.checks.resume.state import Difference, Ranks
from distlab.history.training.trainee import Trainee
from distlab.protocol.events import FileRead
from distlab.protocol.resume import WEIGHTS


@dataclass(frozen=True)
class Terms:
    """What may be expected of a restart."""

    main: Life
    has_other_command: bool = False
    has_same_plan: bool = True
    """False if the command that resumes may ask for another length or schedule."""
    is_resized: bool = False
    was_warned: bool = False
    was_finished: bool = False
    """The job had run to its end, so whatever it now trains is a new piece of work."""
    takes_any_file: bool = False


@dataclass(eq=False)
class Restart:
    terms: Terms
    past: Ranks
    """The steps that led to the kill. Those of earlier lives that were lost are left out."""
    saves: list[Save]
    """With their steps counted as in `past`."""
    life: Life
    earlier_positions: list[int] = field(default_factory=list)

    @property
    def killed_at(self) -> int:
        return max(map(len, self.past.values()), default=0)

    @cached_property
    def loads(self) -> list[FileRead]:
        return checkpoints.loads(self.life, self.saves)

    @cached_property
    def _matches(self) -> set[int]:
        """The positions whose weights some rank has."""
        past, now = self.past, self.life.steps
        if self.terms.is_resized and now:
            steps = (0, *(each.step for each in self.saves))
            return {at for at in steps if all(x.what != "weights" for x in state.resized_differences(past, at, now))}
        return {at for rank in now if rank in past for at in state.positions_with_weights(past[rank], now[rank])}

    @cached_property
    def position(self) -> int:
        """The number of steps behind the checkpoint that it went on from, or should have."""
        saved, read = [each.step for each in self.saves], {each.path for each in self.loads}
        loaded = [each.step for each in self.saves if each.main_file.path in read]
        return max(self._matches.intersection(saved) or self._matches - {0} or loaded or saved or [0])

    @property
    def save(self) -> Save | None:
        return min(self.saves, key=lambda each: abs(each.step - self.position), default=None)

    @property
    def has_started_over(self) -> bool:
        if not self.life.steps or (self.position in self._matches and self.position):
            return False
        if not self.loads:
            return True
        has_state = any(steps[0].held.before.keys() - {WEIGHTS} for steps in self.life.steps.values())
        return 0 in self._matches and not has_state and self.course.way != "same"

    @cached_property
    def passes(self) -> Passes:
        return Passes.of(self.terms.main)

    @property
    def surplus(self) -> int | None:
        terms = self.terms
        is_known = terms.main.has_finished and self.life.has_finished and terms.has_same_plan and not terms.is_resized
        return self.position + len(self.life.lead) - len(terms.main.lead) if is_known else None

    def _expected(self, agree: Callable[[Step, Step], bool]) -> Ranks:
        """The past, and then the main run's later steps if the two runs were alike so far."""
        main = self.terms.main.steps if self.terms.has_same_plan else {}
        return {
            rank: steps + main.get(rank, [])[len(steps) :] if all(map(agree, steps, main.get(rank, []))) else steps
            for rank, steps in self.past.items()
        }

    @cached_property
    def course(self) -> Course:
        now = self.life.steps
        if self.terms.was_finished or not now:
            return Course("unseen")
        if self.terms.is_resized:
            return resized_course(self.past, self.position, now, self.passes)
        expected = self._expected(Step.has_samples_of)
        return Samples(expected, self.position, now, self.passes, self.surplus, self.terms.was_warned).course()

    @cached_property
    def differences(self) -> list[Difference]:
        found = [*self._of_state(), *self._of_schedule(), *self._of_the_choice()]
        if self.course.difference:
            found.append(self.course.difference)
        elif length := self._of_length():
            found.append(length)
        return found

    def _of_state(self) -> Iterator[Difference]:
        past, position, now = self.past, self.position, self.life.steps
        if not now:
            return
        compare = state.resized_differences if self.terms.is_resized else state.state_differences
        for difference in compare(past, position, now):
            is_left_out = self.terms.was_finished and self.save is not None and not self.save.has_optimizer
            if difference.what == "weights" or not is_left_out:
                yield difference
        if not self.terms.is_resized:
            yield from state.other_differences(past, position, now)

    def _of_schedule(self) -> Iterator[Difference]:
        terms = self.terms
        if terms.was_finished or terms.is_resized or not terms.has_same_plan:
            return
        shifts, whole = range(-1 if terms.was_warned else 0, 1), True
        if self.course.way in ("next-pass", "new-pass") and self.surplus != 0:
            following = self.passes.start_after(self.position) or self.position
            shifts, whole = range(shifts.start, following - self.position + 1), False
        if found := rate_difference(self._expected(have_one_schedule), self.position, self.life.steps, shifts, whole):
            yield found

    def _of_the_choice(self) -> Iterator[Difference]:
        if self.terms.has_other_command or not self.life.steps or not (used := self.save):
            return
        whole = (each for each in self.saves if used.step < each.step < self.killed_at and not each.is_in_background)
        if newer := [each for each in whole if checkpoints.sorts_before(each, used)]:
            own, other = (checkpoints.name_of(self.life.history, each) for each in (used, newer[-1]))
            text = f"it loaded {own}, which sorts after the newer {other}"
            yield Difference(
                "weights", text, "choose the checkpoint by its number, not by its name", cells=(other, own)
            )

    @property
    def _gives_up(self) -> bool:
        """It ends without a step, although the job had gone on from there."""
        terms, life = self.terms, self.life
        due = len(terms.main.lead) if terms.was_warned else self.killed_at
        is_open = terms.has_same_plan and not terms.was_finished and self.position < due
        return is_open and not life.steps and life.has_finished

    def _of_length(self) -> Difference | None:
        terms, surplus = self.terms, self.surplus
        if self._gives_up:
            fix = "continue from the saved step and epoch; a checkpoint alone does not mean that the job is done"
            return Difference("data", "it ends without another step", fix, cells=("more steps", "none"))
        if not surplus or terms.was_finished or self.course.way == "next-pass" or (terms.was_warned and surplus == 1):
            return None
        if surplus < 0 and self.position - surplus == self.passes.start_after(self.position) != 0:
            if self.position not in self.passes.starts:
                return None
        # A command for resuming may mean "train as much again".
        if terms.has_other_command and surplus == self.position != self.passes.length:
            return None
        may_stop_early = any(_evaluates_midway(each) for each in terms.main.trainees)
        if may_stop_early and not self.follows_main:
            return None
        return length_difference(len(terms.main.lead), surplus, [*self.earlier_positions, self.position], self.passes)

    @property
    def follows_main(self) -> bool:
        """Whether its weights are those of the uninterrupted run, bit for bit, as far as both went."""
        pairs = list(zip(self.terms.main.lead[self.position :], self.life.lead, strict=False))
        return bool(pairs) and pairs[-1][0].held.outcome == pairs[-1][1].held.outcome

    @property
    def has_other_random_state(self) -> bool:
        if not any(loss.random_state for each in self.life.trainees for loss in each.losses) or self.terms.is_resized:
            return False
        pairs = ((self.past.get(rank, [])[self.position :], steps) for rank, steps in self.life.steps.items())
        return any(then and then[0].held.random_state != now[0].held.random_state for then, now in pairs)


def _evaluates_midway(trainee: Trainee) -> bool:
    return any(0 < each.step < len(trainee.steps) for each in trainee.evaluated_inputs)


def restarts_of(lives: list[Life], terms: Terms) -> Iterator[Restart]:
    past, saves = lives[0].steps, checkpoints.saves_of(lives[0], terms.takes_any_file)
    positions: list[int] = []
    for life in lives[1:]:
        restart = Restart(terms, past, saves, life, list(positions))
        yield restart
        positions.append(at := restart.position)
        past = {rank: past.get(rank, [])[:at] + steps for rank, steps in life.steps.items()}
        newer = (replace(each, step=at + each.step) for each in checkpoints.saves_of(life, terms.takes_any_file))
        saves = [*(each for each in saves if each.step <= at), *newer]
