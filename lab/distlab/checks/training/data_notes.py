"""What is worth knowing about a job's data, and is often meant."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.words import counted, name_ranks
from distlab.checks.naming_ranks import at
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.result import Note
from distlab.history.training.rounds import rounds_of


def notes_on_data(training: Training) -> Iterator[Note]:
    yield from (*_padding(training), *_unseen_samples(training), *_one_random_stream(training))


def _unseen_samples(training: Training) -> Iterator[Note]:
    for each in rounds_of(training.trainees):
        passes = list(each.passes.values())
        facts = passes[0].facts
        is_whole = len(passes) == len(training.trainees) > 1 and all(p.is_finished and p.has_indices for p in passes)
        if not (is_whole and facts.size and facts.told_rank is not None and each.has_no_repeats):
            continue
        # Less than a batch on each rank may have been dropped.
        if (unseen := facts.size - sum(len(p.samples) for p in passes)) >= len(passes) * passes[0].batch_ends[0]:
            source = training.run.history.source(passes[0].sampler or passes[0].loader)
            message = (
                f"in pass {each.number} no rank got {unseen:,} of the {facts.size:,} samples behind the "
                f"sampler{at(source)}; see that the data is split once, and by the world size"
            )
            yield Note(kind="unseen-samples", message=message, job=training.job)
            return


def _padding(training: Training) -> Iterator[Note]:
    for use in ("evaluation", "training"):
        for each in rounds_of(training.trainees, use):
            passes = list(each.passes.values())
            facts = passes[0].facts
            if len({p.facts.told_rank for p in passes}) != facts.told_world or not all(p.is_finished for p in passes):
                continue
            extra = sum(len(p.samples) for p in passes) - (facts.size or 0)
            if len(passes) == facts.told_world and 0 < extra < len(passes) * passes[0].batch_ends[0]:
                source = training.run.history.source(passes[0].sampler or passes[0].loader)
                effect = "unless the job drops them, they count twice in its results" if use == "evaluation" else None
                repeats = counted(extra, "repeated one")
                message = f"the sampler{at(source)} pads {facts.size:,} samples with {repeats} for {use}"
                message += f"; {effect}" if effect else ", so that all ranks have as many"
                yield Note(kind="sampler-padding", message=message, job=training.job)
                return


def _one_random_stream(training: Training) -> Iterator[Note]:
    for trainee in training.trainees:
        states = [each.random_state for each in trainee.losses[:8]]
        alike = [
            other
            for other in training.trainees
            if any(states) and [each.random_state for each in other.losses[:8]] == states
            if other is trainee or training.are_data_parallel(trainee, other)
        ]
        if len(alike) > 1:
            message = (
                f"{name_ranks(ranks_of(alike))} draw the same random numbers in the model, so their dropout masks and "
                "noise are the same; for different ones, add the rank to the seed once the model is built"
            )
            yield Note(kind="one-random-stream", message=message, job=training.job, ranks=ranks_of(alike))
            return
