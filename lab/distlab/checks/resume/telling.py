"""The summary, the notes and the table of a check of resuming."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.paths import shape_of
from distlab.base.words import counted
from distlab.checks.resume import saves
from distlab.checks.resume.restarts import Restart
from distlab.checks.resume.trials import Trial, occasion
from distlab.history.result import Note, SideBySide, SideBySideRow

_LABELS = {"weights": "weights", "optimizer": "optimizer state", "learning-rate": "learning rate", "data": "samples"}
_WAYS = {
    "new-order": ("random-state", "the job shuffles its samples differently than it would have without the kill"),
    "one-step-again": ("resume-position", "the job repeats one batch, because its signal handler saved in mid-step"),
    "next-pass": ("resume-position", "the job skips the rest of the interrupted epoch, and starts the next"),
    "new-pass": ("resume-position", "the job starts a newly shuffled epoch instead of finishing the interrupted one"),
}


def compared(restart: Restart) -> list[str]:
    terms = restart.terms
    if not restart.life.steps:
        return []
    has_optimizer = not terms.was_finished or (restart.save is not None and restart.save.has_optimizer)
    has_rates = terms.has_same_plan and not (terms.was_finished or terms.is_resized)
    return [
        "weights",
        *["optimizer"] * has_optimizer,
        *["learning-rate"] * has_rates,
        *["data"] * (restart.course.way == "same"),
    ]


def summary_of(trial: Trial) -> str:
    restart = trial.restarts[0]
    if not (labels := [_LABELS[each] for each in compared(restart)]):
        return f"{occasion(restart)}, it found its checkpoint and had nothing left to train"
    parts = f"{', '.join(labels[:-1])} and {labels[-1]}" if labels[1:] else labels[0]
    lost = "" if restart.terms.was_finished else f" and lost {counted(restart.killed_at - restart.position, 'step')}"
    ranks = counted(len(restart.life.steps), "rank")
    return (
        f"{occasion(restart)}, {ranks} resumed from step {restart.position} with the same {parts}{lost and ','}{lost}"
    )


def notes_on(trial: Trial) -> Iterator[Note]:
    for restart in trial.restarts if trial.holds else ():
        for kind, text in _remarks(restart):
            yield Note(kind=kind, message=f"resumed from step {restart.position}, {text}", job=restart.terms.main.job)


def _remarks(restart: Restart) -> Iterator[tuple[str, str]]:
    if restart.terms.was_finished:
        return
    if restart.has_other_random_state:
        advice = "to get the same ones, save each rank's RNG state, and restore it after the loader's iterator is made"
        yield "random-state", f"the job draws different random numbers than it would have without the kill; {advice}"
    if (way := _WAYS.get(restart.course.way)) is not None:
        yield way
    history, loaded = restart.life.history, {shape_of(each.path) for each in restart.loads}
    if newer := [each for each in restart.saves if each.step > restart.position and loaded & each.shapes]:
        yield "resume-position", f"the job did not load the newer checkpoint {saves.name_of(history, newer[-1])}"


def table_of(trial: Trial) -> SideBySide:
    restart = trial.restarts[-1]
    table = SideBySide(title=occasion(restart).capitalize().replace("sig", "SIG"), columns=["uninterrupted", "resumed"])
    table.runs = ["", trial.name]
    position = 0 if restart.has_started_over else restart.position
    cells = [f"step {restart.killed_at}", f"step {position}" if restart.life.steps else "no step was taken"]
    table.rows.append(SideBySideRow(label="training continues from", cells=cells, differs=restart.has_started_over))
    for what, label in _LABELS.items() if not restart.has_started_over else ():
        rows = [
            SideBySideRow(label=label, cells=list(x.cells), differs=True) for x in restart.differences if x.what == what
        ]
        same = [f"as after step {position}", "the same" if what in compared(restart) else "not compared"]
        table.rows += rows or [SideBySideRow(label=label, cells=same)]
    return table
