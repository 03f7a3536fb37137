"""A job's lives in one run: from its start to a kill, and from each restart to the next."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from distlab.history.history import History
from distlab.history.result import Reason
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training.reading import read_trainees
from distlab.history.training.trainee import Pass, Trainee
from distlab.protocol.events import DataStored, JobStarted, Preempted, ProcessEvent
from distlab.protocol.resume import DATA_NAME, Held, ResumeClock

RESUMED_JOB = "resumed"
"""A job that saves only at its end is started again as a second job, with this after its name."""


@dataclass(eq=False)
class Step:
    held: Held
    rows: tuple[int, ...] = ()
    """Digests of what the model was called with."""
    drawn: tuple[int, ...] = ()
    """The samples of the batches drawn since the step before. A loader may be a batch ahead of the model."""
    last_drawn: tuple[int, ...] = ()
    """The newest batch. Unlike `drawn`, it is the same whether or not the job has just skipped some."""
    of_pass: Pass | None = None

    def has_samples_of(self, other: Step) -> bool:
        return any(
            own and own == others for own, others in ((self.rows, other.rows), (self.last_drawn, other.last_drawn))
        )


@dataclass(eq=False)
class Life:
    history: History
    job: str
    began: float
    ended: float
    steps: dict[int, list[Step]] = field(default_factory=dict)
    """By rank. A rank that took no step is left out."""
    nodes: dict[int, str] = field(default_factory=dict)
    trainees: list[Trainee] = field(default_factory=list)

    @property
    def lead(self) -> list[Step]:
        """The steps of the lowest rank that took the most."""
        return max(self.steps.values(), key=len, default=[])

    @property
    def has_finished(self) -> bool:
        ending = self.history.ending(self.job)
        return ending is not None and ending.how == "finished" and ending.time <= self.ended

    def has(self, event: ProcessEvent) -> bool:
        process = self.history.roster.processes[event.process]
        return process.job == self.job and self.began <= process.started < self.ended

    def step_at(self, event: ProcessEvent) -> int:
        """How many steps the rank behind an event had taken by then."""
        rank = self.history.actor(event).rank
        steps = self.steps.get(-1 if rank is None else rank, self.lead)
        return bisect_right(steps, event.time, key=lambda step: step.held.time)


_read: WeakKeyDictionary[History, dict[str, list[Life]]] = WeakKeyDictionary()


def lives_of(run: Run, job: str) -> list[Life]:
    known = _read.setdefault(run.history, {})
    if job not in known:
        known[job] = _read_lives(run, job)
    return known[job]


def _read_lives(run: Run, job: str) -> list[Life]:
    history = run.history
    restarts = [each.time for each in history.of(Preempted) if each.job == job and each.ranks]
    lives = [Life(history, job, *span) for span in zip([-math.inf, *restarts], [*restarts, math.inf], strict=True)]
    if any(each.job == f"{job}.{RESUMED_JOB}" for each in history.of(JobStarted)):
        lives.append(Life(history, f"{job}.{RESUMED_JOB}", -math.inf, math.inf))
    clocks = {each.process: each for each in history.of(ResumeClock)}
    stored = [each for each in history.of(DataStored) if each.name == DATA_NAME]
    chosen: dict[tuple[Life, int], tuple[DataStored, list[Held]]] = {}
    for event, (actor, data) in zip(stored, run.data(DATA_NAME) if stored else (), strict=True):
        life = next((each for each in lives if each.has(event)), None)
        if life and actor.rank is not None:
            records = _records(history, event, data, clocks.get(event.process))
            # A rank may be several processes in turn, of which one does the training.
            if len(records) > len(chosen.get((life, actor.rank), (event, []))[1]):
                chosen[life, actor.rank] = event, records
    for (life, rank), (event, records) in sorted(chosen.items(), key=lambda each: each[0][1]):
        trainees = [each for each in read_trainees(run) if each.process == event.process]
        life.steps[rank], life.nodes[rank] = _with_samples(records, trainees), event.node
        life.trainees += trainees
    return lives


def _records(history: History, event: DataStored, data: bytes, clock: ResumeClock | None) -> list[Held]:
    """A last line with no end was cut short by the kill."""
    try:
        lines = map(json.loads, data.split(b"\n")[:-1])
        records = [Held(**{name: each[name] for name in Held.FIELDS if name in each}) for each in lines]
    except (ValueError, TypeError) as error:
        raise MissingEvidence(Reason("evidence-lost", f"cannot read {event.file}: {error!r}")) from None
    if clock:
        for record in records:
            record.time = history.drift.after(event.node, clock.time, record.time - clock.clock)
    return records


def _trained_passes(trainee: Trainee) -> list[Pass]:
    """One whose batches were all skipped but the last looks like no training, until its loader begins another."""
    trained = list(trainee.passes_for("training"))
    if not trained or not trained[0].first_step:
        return trained
    return [
        *[each for each in trainee.passes if not each.first_step and each.loader == trained[0].loader][-1:],
        *trained,
    ]


def _with_samples(records: list[Held], trainees: list[Trainee]) -> list[Step]:
    rows: dict[int, list[int]] = defaultdict(list)
    batches: dict[int, list[tuple[Pass, tuple[int, ...]]]] = defaultdict(list)
    for trainee in trainees:
        for given in trainee.trained_inputs:
            rows[given.step] += given.rows
        for each in _trained_passes(trainee):
            # An index names a sample however it is augmented, and whatever seed made the dataset.
            samples = each.indices if each.has_indices else each.samples
            for step, start, end in zip(each.batch_steps, [0, *each.batch_ends], each.batch_ends, strict=False):
                batches[step].append((each, tuple(samples[start:end])))
    steps, taken = [], 0
    newest: tuple[Pass | None, tuple[int, ...]] = None, ()
    for record in records:
        since = range(taken, record.number)
        drawn = [batch for step in since for batch in batches[step]]
        newest, taken = drawn[-1] if drawn else newest, record.number
        own_rows = tuple(row for step in since for row in rows[step])
        samples_drawn = tuple(sample for _, batch in drawn for sample in batch)
        steps.append(Step(record, own_rows, samples_drawn, newest[1], newest[0]))
    return steps
