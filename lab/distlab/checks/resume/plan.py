"""Chooses where to kill a job from the checkpoints of its main run, and makes those runs' scenarios."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distlab.base.paths import shape_of
from distlab.base.words import counted
from distlab.checks.resume import saves as checkpoints
from distlab.checks.resume.commands import keeps_the_plan, named_saves
from distlab.checks.resume.lives import RESUMED_JOB, Life, lives_of
from distlab.checks.resume.passes import Passes
from distlab.checks.resume.restarts import Terms
from distlab.checks.resume.saves import Save
from distlab.checks.resume.settings import Experiment, ResumeSettings
from distlab.history.runs import Run
from distlab.scenario.model.faults import Fault, Preempt, Trigger
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.preempted import after_preemption
from distlab.scenario.variants import only_for, with_cluster

# A job of up to this many steps is followed to its end, where a slip in counting shows.
_SHORT_JOB = 1000
_STEPS_TO_COMPARE = 4


@dataclass
class Plan:
    run: Run
    settings: ResumeSettings
    main: Life
    is_asked: bool

    @classmethod
    def of(cls, run: Run, settings: ResumeSettings, is_asked: bool) -> Plan:
        """For the job that trains and saves."""
        plans = [cls(run, settings, lives_of(run, job)[0], is_asked) for job in run.scenario.jobs]
        return max(plans, key=lambda each: (bool(each.saves), bool(each.total)))

    @property
    def total(self) -> int:
        return len(self.main.lead)

    @cached_property
    def saves(self) -> list[Save]:
        saves = checkpoints.saves_of(self.main, takes_any_file=self.is_asked)
        return saves if self._named(saves) not in ([], saves) else checkpoints.meant_for_resuming(self.main, saves)

    @property
    def _words(self) -> list[str]:
        command = self.settings.command
        return shlex.split(command) if isinstance(command, str) else command or []

    def _named(self, saves: list[Save]) -> list[Save]:
        return named_saves(saves, self._words, self.main.history.run.project)

    @cached_property
    def _usable(self) -> list[Save]:
        """Those that a restart can go on from."""
        return self._named(self.saves) or self.saves

    @property
    def midway(self) -> list[Save]:
        return [each for each in self._usable if each.step < self.total]

    @cached_property
    def obstacle(self) -> str | None:
        """Why no run is worth making."""
        main, settings = self.main, self.settings
        if not self.run.has_succeeded:
            return "the job failed before this could be checked"
        if not self.total:
            return "the job took no step of a torch.optim optimizer, so it has no training to resume"
        if any(main.history.roster.processes[each.process].is_pooled for each in main.trainees):
            return "the training runs in Ray's workers, which Ray restarts itself; test that with the fault `kill`"
        if not self.is_asked and (len(main.steps) == 1 or all(each.rank is None for each in main.trainees)):
            return "no ranks train together; pass --check resume to restart the job all the same"
        if self.midway or settings.signal:
            return None
        if not main.has_finished:
            return (
                f"the job wrote no checkpoint before step {self.total}, where it was stopped; have it save more often, "
                "or pass an --until-step past its second checkpoint"
            )
        if not self.saves:
            return (
                f"the job wrote no checkpoint in {counted(self.total, 'step')}; have it save one. If it saves only "
                "when it is warned, name that as `checks: {resume: {signal: TERM}}`"
            )
        if not self.is_asked and not checkpoints.search_for(main, self.saves):
            name = checkpoints.name_of(main.history, self.saves[0])
            return (
                f"the job saves only at its end, and never looks for {name}; if a command does, pass --resume-command"
            )
        return None

    def terms(self, **changes: Any) -> Terms:
        command, job = self.settings.command, self.run.scenario.jobs[self.main.job]
        has_same_plan = not command or keeps_the_plan(job.argv, self._words)
        return Terms(self.main, bool(command), has_same_plan, takes_any_file=self.is_asked, **changes)

    @cached_property
    def first(self) -> Save:
        """Resuming within a pass takes the most, so an early save that lies there is best."""
        starts = Passes.of(self.main).starts
        # The job may resume from only one of its kinds of file, so each must be there.
        begun = max({shape_of(each.main_file.path): each.step for each in self.midway[::-1]}.values())
        ready = [each for each in self.midway if each.step >= begun]
        return next((each for each in ready[:3] if each.step not in starts), ready[0])

    @cached_property
    def second(self) -> Save | None:
        """If possible where a name gains a digit, or else in a later pass, where the epoch must be restored too."""
        later = [each for each in self.midway if each.step > self.first.step]
        for earlier, each in zip([self.first, *later], later, strict=False):
            if each.step <= _SHORT_JOB and checkpoints.sorts_before(each, earlier):
                return each
        pass_end = Passes.of(self.main).start_after(self.first.step) or 0
        return next((each for each in later if each.step >= pass_end), later[0] if later else None)

    @property
    def to_tear(self) -> Save | None:
        """No one would pass a command for resuming to a job that has never saved."""
        later = [each for each in self._usable if each.step > self.first.step and each.shapes & self.first.shapes]
        return later[0] if later else None if self.settings.command else self.first

    def _last_step_of(self, save: Save) -> int:
        """The last step at which it is the newest. The steps up to there show how the job should go on."""
        return min((each.step for each in self.saves if each.step > save.step), default=self.total)

    def _at(self, steps: int) -> Trigger:
        """The trigger counts some steps that train nothing."""
        return Trigger(step=self.main.lead[steps - 1].held.number, job=self.main.job)

    def restart(self, nodes: int | None = None) -> Scenario:
        return self._scenario([self._at(self._last_step_of(self.first))], nodes=nodes)

    def two_restarts(self, second: Save) -> Scenario:
        again = self._last_step_of(second) - self.first.step
        return self._scenario([self._at(self._last_step_of(self.first)), self._at(again)])

    def warned(self, nodes: int | None = None) -> Scenario:
        """Between two saves, so that it shows whether the job made one of its own."""
        start, end = (self.first.step, self._last_step_of(self.first)) if self.midway else (0, min(self.total, 200))
        optimizers = len({each.held.optimizer for each in self.main.lead})
        step = max(start + ((end - start) // 2 - 1) // optimizers * optimizers, start + optimizers)
        return self._scenario([self._at(min(step, self.total))], signal=self.settings.signal or "TERM", nodes=nodes)

    def torn(self, save: Save, moment: Trigger) -> Scenario:
        return self._scenario([moment], last_step=min(self._last_step_of(save), 2 * save.step) + _STEPS_TO_COMPARE)

    def after_the_end(self, nodes: int | None = None) -> Scenario:
        name, scenario = self.main.job, self._scenario([], nodes=nodes)
        preempt = Preempt(command=self.settings.command, nodes=nodes)
        job = after_preemption(scenario, name, preempt).jobs[name]
        job = job.model_copy(update={"after": name, "until": Trigger(step=_STEPS_TO_COMPARE)})
        return scenario.model_copy(update={"jobs": scenario.jobs | {f"{name}.{RESUMED_JOB}": job}})

    def _scenario(
        self, moments: list[Trigger], *, signal: str = "KILL", nodes: int | None = None, last_step: int | None = None
    ) -> Scenario:
        name, steps = self.main.job, [each.step for each in moments if each.step]
        is_in_background = signal == "KILL" and any(each.is_in_background for each in self.saves)
        experiment = Experiment(detail="sums" if nodes else "digests", settle_at=steps if is_in_background else [])
        scenario = only_for(self.run.scenario, data=True, resume=ResumeSettings(experiment=experiment))
        if last_step is None and self.main.has_finished and (self.total <= _SHORT_JOB or not steps):
            last_step = 3 * self.total + _STEPS_TO_COMPARE
        elif last_step is None:
            # Each life counts its own steps, so this ends the last one, and any that is never killed.
            last_step = max(min(self.total, _SHORT_JOB), *steps) * (1 if signal == "KILL" else 2) + _STEPS_TO_COMPARE
        changes: dict[str, Any] = {"until": Trigger(step=last_step)}
        if nodes and nodes > scenario.cluster.nodes:
            changes["nodes"] = list(scenario.ranks_by_node(name))
            scenario = with_cluster(scenario, nodes=nodes)
        preempt = Preempt(signal=signal, job=name, command=self.settings.command, nodes=nodes)
        return scenario.model_copy(
            update={
                "jobs": scenario.jobs | {name: scenario.jobs[name].model_copy(update=changes)},
                "faults": [Fault(preempt=preempt, when=each) for each in moments],
                "timeout": scenario.timeout * (len(moments) + 2),
            }
        )
