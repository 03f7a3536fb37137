"""Reads the training probe's records."""

from __future__ import annotations

import json
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from distlab.history.coverage import losses
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training.trainee import Input, Look, Loss, Model, Pass, Tensor, Trainee
from distlab.history.training.uses import Uses
from distlab.protocol import training
from distlab.protocol.events import DataStored, Stack
from distlab.protocol.training import DATA_NAME, PROBE_NAME, Record

_read: WeakKeyDictionary[History, list[Trainee]] = WeakKeyDictionary()


def read_trainees(run: Run) -> list[Trainee]:
    """Those of ranks, by job, attempt and rank. Raises MissingEvidence if some of the record is lost."""
    history = run.history
    if history not in _read:
        if lost := losses(history, (), [PROBE_NAME]):
            raise MissingEvidence(Reason("probe-failed", lost[0].detail))
        trainees = []
        is_stored = any(each.name == DATA_NAME for each in history.of(DataStored))
        for event, file in run.data_files(DATA_NAME) if is_stored else ():
            try:
                trainees += _Reader(history, event).read(file) if history.actor(event).rank is not None else []
            except (OSError, ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
                raise MissingEvidence(Reason("evidence-lost", f"cannot read {event.file}: {error!r}")) from None
        _read[history] = sorted(trainees, key=lambda t: (t.actor.cohort, t.actor.rank))
    return _read[history]


def _records(lines: Iterable[bytes]) -> Iterator[Record]:
    """A last line with no end was cut short by the process's death. Kinds of a later release are passed over."""
    for line in (each for each in lines if each.endswith(b"\n")):
        fields = json.loads(line)
        if kind := training.KINDS.get(fields["record"]):
            yield kind(**{name: fields[name] for name in kind.FIELDS if name in fields})


def _numbers(digests: str, code: str = "Q") -> array[int]:
    numbers = array(code, bytes.fromhex(digests))
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers


class _Reader:
    """Of one process's file."""

    def __init__(self, history: History, stored: DataStored) -> None:
        self._actor, self._stored = history.actor(stored), stored
        self._sites: dict[int | None, Stack] = {None: []}
        self._clock_lead, self._drift = stored.clock_lead, history.drift
        self._step = 0
        self._passes: dict[int, Pass] = {}
        self._models: dict[int, Model] = {}

    def read(self, lines: Iterable[bytes]) -> list[Trainee]:
        lives: list[tuple[Trainee, Uses]] = []
        for record in _records(lines):
            if isinstance(record, training.Site):
                self._sites[record.number] = record.stack
            elif isinstance(record, training.Began):
                if self._clock_lead is None:  # An older release did not store it.
                    self._clock_lead = record.time - self._stored.time
                trainee = Trainee(self._actor, self._stored.process, record.rank, record.group)
                lives.append((trainee, Uses(trainee)))
            else:
                self._add_work(record, *lives[-1])
                self._add_data(record, *lives[-1])
                self._add_weights(record, lives[-1][0])
        for _, uses in lives:
            uses.conclude()
        return [trainee for trainee, _ in lives]

    def _add_work(self, record: Record, trainee: Trainee, uses: Uses) -> None:
        if isinstance(record, training.Step):
            time = self._drift.after(self._stored.node, 0, record.time - (self._clock_lead or 0))
            self._step, record.time = record.number, round(time, 6)
            trainee.steps.append(record)
            uses.stepped()
        elif isinstance(record, training.Backward):
            stack = self._sites[record.site]
            trainee.losses.append(Loss(self._step, stack, record.loss, record.output, record.random_state))
            uses.went_backward()
        elif isinstance(record, training.Call):
            given = Input(self._step, self._sites[record.site], _numbers(record.rows), record.count, record.elements)
            uses.called(given, record.has_gradients, record.is_training_mode)
        elif isinstance(record, training.Shared):
            trainee.shared.add((record.what, tuple(record.ranks)))

    def _add_data(self, record: Record, trainee: Trainee, uses: Uses) -> None:
        if isinstance(record, training.PassBegan):
            loader, sampler, split = map(
                self._sites.__getitem__, (record.loader_site, record.sampler_site, record.split_site)
            )
            self._passes[record.number] = Pass(record, loader, sampler, split, self._step, self._step)
            trainee.passes.append(self._passes[record.number])
        elif isinstance(record, training.Batch):
            of_pass = self._passes[record.of_pass]
            of_pass.samples += _numbers(record.samples)
            of_pass.labels += _numbers(record.labels, "I")
            of_pass.indices.fromlist(record.indices)
            of_pass.batch_ends.append(len(of_pass.samples))
            of_pass.batch_steps.append(self._step)
            of_pass.workers.append(record.worker)
            of_pass.elements, of_pass.last_step = of_pass.elements + record.elements, self._step
            uses.drew(of_pass)
        elif isinstance(record, training.PassEnded):
            self._passes[record.number].is_finished = True

    def _add_weights(self, record: Record, trainee: Trainee) -> None:
        if isinstance(record, training.Model):
            tensors = [Tensor(name, role, by, ranks and tuple(ranks)) for name, role, by, ranks, *_ in record.tensors]
            self._models[record.number] = Model(record.signature, tensors, record.is_loose)
            trainee.models.append(self._models[record.number])
        elif isinstance(record, training.Weights):
            looks = self._models[record.model].looks
            digests, stack = record.digests or looks[-1].digests, self._sites[record.site]
            looks.append(Look(record.moment, self._step, stack, digests, record.whole, record.non_finite or ()))
        elif isinstance(record, training.Left):
            for model in trainee.models:
                model.is_closed = True
