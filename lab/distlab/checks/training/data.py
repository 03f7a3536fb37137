"""`data`: each rank trains on its own samples, in a new order each pass, and on none that another holds out."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.words import counted
from distlab.checks.base import Check, Outcome
from distlab.checks.training import data_probe
from distlab.checks.training.data_notes import notes_on_data
from distlab.checks.training.duplicate_streams import between_workers, without_loaders
from distlab.checks.training.duplicates import DUPLICATE_DATA, between_ranks
from distlab.checks.training.idleness import common_reason
from distlab.checks.training.same_order import SAME_ORDER, same_orders
from distlab.checks.training.split_leak import SPLIT_LEAK, split_leaks
from distlab.checks.training.teams import NO_STEP, Training, ambiguity, steps_of, trainings_of
from distlab.history.observations import Probe
from distlab.history.result import Finding, Note
from distlab.history.runs import Runs
from distlab.history.training.counting import count_different
from distlab.history.training.reading import read_trainees
from distlab.history.training.rounds import Round, count_identities, rounds_of
from distlab.protocol.message import Message
from distlab.protocol.reports import BulkData
from distlab.scenario.model.declarations import NoSettings


class DataCheck(Check):
    name = "data"
    description = "Checks that ranks train on different samples, in a new order each pass, and agree on the split."
    kinds = (DUPLICATE_DATA, SAME_ORDER, SPLIT_LEAK)
    is_default = True

    def observe(self, settings: NoSettings) -> list[Probe]:
        return [Probe(data_probe)]

    def needs(self, settings: NoSettings) -> list[type[Message]]:
        return [BulkData]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        trainings = trainings_of(runs.main, read_trainees(runs.main))
        outcome = Outcome()
        findings: dict[object, Finding] = {}
        notes: dict[object, Note] = {}
        for training in trainings:
            if training.is_ambiguous:
                outcome.unknown.append(ambiguity(training))
                continue
            # Attempts and ranks that are in no group repeat one mistake.
            for finding in _findings(training):
                findings.setdefault((finding.job, finding.kind, finding.source), finding)
            for note in notes_on_data(training):
                notes.setdefault((note.job, note.kind), note)
        outcome.findings = list(findings.values())
        outcome.notes = [each for each in notes.values() if not (findings and each.kind == "unseen-samples")]
        outcome.summary = _summary(trainings)
        if outcome.summary is None:
            unseen = "the job's samples came through no DataLoader, and no call of a module showed them"
            outcome.nothing_to_check = unseen if trainings else common_reason(runs.main.history) or NO_STEP
        return outcome


def _findings(training: Training) -> Iterator[Finding]:
    rounds = rounds_of(training.trainees)
    leaks = list(split_leaks(training))
    duplicates = list(between_ranks(training, rounds))
    for finding, is_split in duplicates:
        # Ranks that each make their own split overlap in training too, and mending the split mends both.
        if leaks and is_split:
            leaks[0].consequences.append(finding.message)
        else:
            yield finding
    # Where one rank reads for all, its loader says nothing of what the others got.
    if not any(len(each.passes) > 1 for each in rounds) or (not duplicates and all(map(_is_uncollated_stream, rounds))):
        yield from without_loaders(training)
    yield from (*between_workers(training, rounds), *leaks, *same_orders(training))


def _is_uncollated_stream(of_round: Round) -> bool:
    """What it yields may be whole batches, in which two ranks can have the same samples in another order."""
    return all(
        each.facts.is_iterable and len(each.samples) == len(each.batch_ends) for each in of_round.passes.values()
    )


def _summary(trainings: list[Training]) -> str | None:
    trainees = [each for training in trainings for each in training.trainees if each.steps]
    ranks = counted(len({(each.actor.job, each.actor.rank) for each in trainees}), "rank")
    trained = f"{ranks} trained {counted(steps_of(trainees), 'step')}"
    rounds: list[Round] = [each for training in trainings for each in rounds_of(training.trainees)]
    passes = [of_pass for each in rounds for of_pass in each.passes.values()]
    if samples := count_identities(passes):
        is_in_one_group = all(each.rank is not None for each in trainees) or len(trainees) == 1
        once = is_in_one_group and all(each.has_no_repeats for each in rounds)
        # Ranks that build datasets of their own can hold one sample under several indices.
        if len({each.facts.fingerprint for each in passes}) > 1 and not once:
            samples = min(samples, count_different([each.samples for each in passes]))
        return f"{trained} on {counted(samples, 'sample')}{', none twice in an epoch' if once else ''}"
    if rows := count_different([each.trained_inputs.all_rows for each in trainees]):
        return f"{trained} on {counted(rows, 'different row')}, as the model was given them"
    return None
