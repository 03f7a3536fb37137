"""What each rank evaluated and what it published, in order."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from distlab.checks.evaluation import values
from distlab.checks.evaluation.values import Key, Value
from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.history.runs import Run
from distlab.history.training.reading import read_trainees
from distlab.protocol import evaluation, training
from distlab.protocol.events import DataStored, Stack
from distlab.protocol.training import DATA_NAME, SAMPLE_WIDTH, Record

_KINDS = training.KINDS | evaluation.KINDS


@dataclass(eq=False)
class Evaluation:
    """One pass of a loader that was not trained on, or calls in a row with no backward pass."""

    trainings: int
    """The training calls and the backward passes before it."""
    stack: Stack
    """Where its sampler or loader was made, or else where the model was called."""
    loader: training.PassBegan | None = None
    is_finished: bool = False
    samples: list[str] = field(default_factory=list)
    """Digests, from the loader or else of the rows that the model was given."""
    batches: list[int] = field(default_factory=list)
    """Their sizes."""
    inputs: list[str] = field(default_factory=list)
    """Digests of the rows that the model was given, at the first line that called it."""
    widths: set[int] = field(default_factory=set)
    """Of those rows."""
    answers: dict[str, float] = field(default_factory=dict)
    """By the digest of a row: the size of the model's output."""
    calls: list[evaluation.Answered] = field(default_factory=list)
    combined: list[list[float]] = field(default_factory=list)
    """What the rank gave to each reduction or gathering, from its beginning until the rank went on training."""

    @property
    def identity(self) -> str:
        """The same on all ranks."""
        return repr(self.stack)


class Publication(NamedTuple):
    value: Value
    stack: Stack
    evaluations: int
    """How many had begun."""
    backwards: int
    is_fresh: bool
    """The rank had not trained since its last evaluation."""
    is_running: bool
    """It was published inside an evaluation's loop."""


@dataclass
class Timeline:
    actor: Actor
    evaluations: list[Evaluation] = field(default_factory=list)
    series: dict[Key, list[Publication]] = field(default_factory=dict)
    losses: list[float | None] = field(default_factory=list)
    """Of each backward pass."""


_read: WeakKeyDictionary[History, dict[str, dict[int, Timeline]]] = WeakKeyDictionary()


def read_timelines(run: Run) -> dict[str, dict[int, Timeline]]:
    """By job and rank. Of a rank's processes, the last one that evaluated counts."""
    history = run.history
    if history not in _read:
        uses = {(each.process, p.facts.number): p.use for each in read_trainees(run) for p in each.passes}
        jobs: dict[str, dict[int, Timeline]] = defaultdict(dict)
        stored = [each for each in history.of(DataStored) if each.name == DATA_NAME]
        for event, (actor, data) in zip(stored, run.data(DATA_NAME) if stored else (), strict=True):
            if actor.rank is None:
                continue
            own: dict[int, str] = {number: use for (process, number), use in uses.items() if process == event.process}
            timeline, known = _Reader(actor, own).read(data), jobs[actor.job].get(actor.rank)
            if known is None or timeline.evaluations or (timeline.losses and not known.evaluations):
                jobs[actor.job][actor.rank] = timeline
        _read[history] = {job: dict(sorted(ranks.items())) for job, ranks in jobs.items()}
    return _read[history]


def _records(data: bytes) -> Iterator[Record]:
    for line in data.split(b"\n")[:-1]:
        fields = json.loads(line)
        if kind := _KINDS.get(fields["record"]):
            yield kind(**{name: fields[name] for name in kind.FIELDS if name in fields})


def _split(digests: str) -> list[str]:
    return [digests[at : at + SAMPLE_WIDTH] for at in range(0, len(digests), SAMPLE_WIDTH)]


def _training_calls(records: list[Record], uses: dict[int, str]) -> set[int]:
    """Their places among the records. A teacher's call, or a second look at the batch, belongs to the step."""
    if not any(isinstance(each, training.Backward | training.Step) for each in records):
        # The job may take its gradients and its steps by hand.
        calls = ((at, each) for at, each in enumerate(records) if isinstance(each, training.Call))
        return {at for at, call in calls if call.has_gradients and call.is_training_mode}
    trained: set[int] = set()
    waiting: list[tuple[int, training.Call]] = []
    last_rows: set[str] = set()
    is_in_a_pass, has_gone_backward = False, False
    for at, record in enumerate(records):
        if isinstance(record, training.Batch):
            was_in_a_pass, is_in_a_pass = is_in_a_pass, uses.get(record.of_pass) == "evaluation"
            if was_in_a_pass or is_in_a_pass:
                waiting, last_rows = [], set()
        elif isinstance(record, training.Call):
            if record.rows in last_rows and not record.has_gradients:
                trained.add(at)
            waiting.append((at, record))
        elif isinstance(record, training.Backward) or (isinstance(record, training.Step) and not has_gone_backward):
            with_gradients = [each for each in waiting if each[1].has_gradients]
            # An evaluation that forgot `no_grad` has only its mode to show for it.
            used = [each for each in with_gradients if each[1].is_training_mode] or with_gradients
            last_rows = {call.rows for _, call in used} - {""} or last_rows
            trained.update(place for place, _ in used)
            trained.update(place for place, call in waiting if used and (call.rows in last_rows or place > used[0][0]))
            waiting, is_in_a_pass = [], False
        if isinstance(record, training.Backward | training.Step):
            has_gone_backward = isinstance(record, training.Backward)
    return trained


@dataclass
class _Moment:
    record: evaluation.Published
    evaluations: int
    backwards: int
    is_fresh: bool
    is_running: bool


class _Reader:
    """Of one process's journal."""

    def __init__(self, actor: Actor, uses: dict[int, str]) -> None:
        self._timeline, self._uses = Timeline(actor), uses
        self._sites: dict[int | None, Stack] = defaultdict(list)
        self._passes: dict[int, training.PassBegan] = {}
        self._open: dict[int | None, Evaluation] = {}
        """Those since the last training, by the number of their pass."""
        self._latest: Evaluation | None = None
        self._call: training.Call | None = None
        self._call_sites: set[int] = set()
        self._row_width = self._trainings = self._input_site = 0
        self._moments: list[_Moment] = []
        self._since_progress: list[_Moment] = []
        """What was published since the latest evaluation last went on."""
        self._drew_for_evaluation = False

    def read(self, data: bytes) -> Timeline:
        records = list(_records(data))
        trained = _training_calls(records, self._uses)
        for at, record in enumerate(records):
            if isinstance(record, training.Site):
                self._sites[record.number] = record.stack
            elif isinstance(record, training.Backward) or at in trained:
                self._on_training(record)
            elif isinstance(record, training.Call):
                self._on_call(record)
            elif isinstance(record, evaluation.Published):
                timeline, is_running = self._timeline, record.is_in_loop and self._drew_for_evaluation
                counts = len(timeline.evaluations), len(timeline.losses)
                self._moments.append(_Moment(record, *counts, self._latest is not None, is_running))
                self._since_progress.append(self._moments[-1])
            else:
                self._on_other(record)
        self._find_values()
        return self._timeline

    def _on_training(self, record: Record) -> None:
        evaluations = self._timeline.evaluations
        if self._latest and not self._call_sites:
            evaluations.pop()  # With no optimizer, a pass that is trained on looks like an evaluation at first.
            for moment in self._since_progress:
                moment.evaluations = len(evaluations)
        self._open, self._latest, self._call, self._drew_for_evaluation = {}, None, None, False
        self._trainings += 1
        if isinstance(record, training.Backward):
            self._timeline.losses.append(record.loss)

    def _on_other(self, record: Record) -> None:
        latest = self._latest
        if isinstance(record, training.PassBegan):
            self._passes[record.number] = record
        elif isinstance(record, training.Batch):
            self._on_batch(record)
        elif isinstance(record, training.PassEnded) and record.number in self._open:
            self._open[record.number].is_finished = True
        elif isinstance(record, evaluation.Combined) and latest:
            latest.combined.append(record.values)
        elif isinstance(record, evaluation.Answered) and latest and self._call:
            latest.calls.append(record)
            if len(record.sizes) == len(rows := _split(self._call.rows)):
                latest.answers = dict(zip(rows, record.sizes, strict=True)) | latest.answers

    def _begin(self, stack: Stack, loader: training.PassBegan | None) -> Evaluation:
        self._latest = Evaluation(self._trainings, stack, loader)
        self._timeline.evaluations.append(self._latest)
        self._call_sites, self._since_progress = set(), []
        return self._latest

    def _go_on(self) -> None:
        for moment in self._since_progress:
            moment.is_running = True
        self._since_progress = []

    def _on_batch(self, batch: training.Batch) -> None:
        self._drew_for_evaluation = self._uses.get(batch.of_pass) == "evaluation"
        if not self._drew_for_evaluation:
            return
        if batch.of_pass not in self._open:
            facts = self._passes[batch.of_pass]
            stack = self._sites[facts.sampler_site] or self._sites[facts.loader_site]
            self._open[batch.of_pass] = self._begin(stack, facts)
        self._go_on()
        current, samples = self._open[batch.of_pass], _split(batch.samples)
        current.samples += samples
        current.batches.append(len(samples))

    def _on_call(self, call: training.Call) -> None:
        current, width = self._latest, call.elements // (call.count or 1)
        is_another = self._since_progress and self._call_sites and call.site not in self._call_sites
        if current is None or is_another:
            current, self._row_width = self._begin(self._sites[call.site], None), width
        self._call = call
        if not self._call_sites:
            self._input_site = call.site
        if call.site == self._input_site:
            current.inputs += _split(call.rows)
            current.widths.add(width)
        self._call_sites.add(call.site)
        # Rows of another width are what one part of the model hands to the next.
        if current.loader is None and (width == self._row_width or call.site == self._first_site(current)):
            self._go_on()
            current.samples += _split(call.rows)
            current.batches.append(call.count)

    def _first_site(self, current: Evaluation) -> int | None:
        return next((site for site in self._call_sites if self._sites[site] is current.stack), None)

    def _find_values(self) -> None:
        found: list[tuple[int, Value]] = []
        openings: dict[int, list[tuple[int, evaluation.Wrote]]] = defaultdict(list)
        for at, moment in enumerate(self._moments):
            if isinstance(record := moment.record, evaluation.Printed):
                found += [(at, each) for each in values.in_line(record.line)]
            elif isinstance(record, evaluation.Logged):
                found += [(at, each) for each in values.in_log(record)]
            elif isinstance(record, evaluation.Wrote):
                openings[record.opening].append((at, record))
        files = values.Files()
        for pieces in openings.values():
            found += [(pieces[at][0], each) for at, each in files.read([piece for _, piece in pieces])]
        for at, value in sorted(found, key=lambda each: each[0]):
            moment = self._moments[at]
            stack = self._sites[moment.record.site]
            publication = Publication(
                value, stack, moment.evaluations, moment.backwards, moment.is_fresh, moment.is_running
            )
            self._timeline.series.setdefault(value.key, []).append(publication)
