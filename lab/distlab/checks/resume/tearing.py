"""The moments within a save at which to kill a job, and what such a kill did."""

from __future__ import annotations

import posixpath
import re

from distlab.base.paths import shape_of
from distlab.checks.files.outside import WRITES
from distlab.checks.naming_ranks import at
from distlab.checks.resume import saves
from distlab.checks.resume.lives import Life
from distlab.checks.resume.restarts import Restart
from distlab.checks.resume.saves import Save
from distlab.checks.resume.trials import COULD_NOT_GO_ON, Trial, faults_in_words
from distlab.history.result import FAILURE_KINDS, Finding
from distlab.protocol.events import FileChanged, SaveHeld
from distlab.scenario.model.faults import Trigger


def moments_in(save: Save, main: Life, tried: Restart) -> list[Trigger]:
    """Within the first file, and before and within the last. What lies between leaves no other kind of damage."""
    used = {shape_of(each.path) for each in saves.first_looks(tried.life) if each.found}
    writes = [each for each in save.writes if shape_of(each.path) in used | {shape_of(save.main_file.path)}]
    first, last = writes[0], writes[-1]
    is_a_folder = first.origin and sum(_folders(each) == _folders(first) for each in writes) > 1
    known = {each.path for each in tried.life.history.of(FileChanged)}
    moments = [(first, 0.5)]
    if is_a_folder and first.origin in known:
        # A search for the newest checkpoint may find the temporary folder.
        drafts = (each for each in main.history.of(FileChanged) if each.path == first.origin and each.how in WRITES)
        moments = [(each, 0.5) for each in drafts if each.time < first.time][-1:]
    if last is not first:
        moments += [(last, 0), *([(last, 0.5)] if last.how != "rename" else [])]
    return [_trigger(write, part, main, write.path in known) for write, part in moments]


def _folders(write: FileChanged) -> tuple[str, str]:
    return posixpath.dirname(write.origin or ""), posixpath.dirname(write.path)


def _trigger(write: FileChanged, part: float, main: Life, has_a_fixed_name: bool) -> Trigger:
    """A name with a time or a loss in it is another in each run."""
    history = main.history
    short, rank = history.shorten(write.path), history.actor(write).rank
    pattern = short if has_a_fixed_name else re.sub(r"\d+", "*", short)
    earlier = [
        each
        for each in history.of(FileChanged)
        if each.time < write.time and each.how in WRITES and main.has(each) and history.actor(each).rank == rank
        if history.matches(pattern, each.path) and not (each.origin and history.matches(pattern, each.origin))
    ]
    is_counted = bool(write.origin and history.matches(pattern, write.origin))
    return Trigger(writing=pattern, count=max(1, len(earlier) + (not is_counted)), part=part, rank=rank, job=main.job)


def _whole_saves(restart: Restart, tried: Restart) -> list[Save]:
    files = {shape_of(each.path) for each in tried.loads} or (tried.save.shapes if tried.save else set())
    return [each for each in restart.saves if each.step < restart.killed_at and each.shapes & files]


def came_too_early(trial: Trial, tried: Restart) -> bool:
    """No one would pass a command for resuming before there is a checkpoint for it."""
    return any(each.terms.has_other_command and not _whole_saves(each, tried) for each in trial.restarts[:1])


def damage(trial: Trial, tried: Restart, compares: bool) -> Finding | None:
    """`tried` is the restart after a whole save. Unless it `compares`, only a failed or a fresh start counts."""
    history = trial.run.history
    if not trial.restarts or not (held := next(iter(history.of(SaveHeld)), None)):
        return None
    restart, finding = trial.restarts[0], trial.finding
    whole = _whole_saves(restart, tried)
    # A save in the background is under way for several steps.
    whole = whole[:-1] if any(each.is_in_background for each in restart.saves) else whole
    failure = finding if finding and finding.kind in FAILURE_KINDS else None
    if failure and not restart.life.steps:
        outcome = "failed when it was started again"
    elif restart.has_started_over:
        if not whole:
            return None
        outcome = f"started over, and lost the intact checkpoint of step {whole[-1].step}"
    elif not compares:
        return None
    elif restart.differences:
        outcome = f"resumed from a mixture of two checkpoints: {faults_in_words(restart)}"
    elif failure:
        outcome = "failed after it was started again"
    elif whole and restart.life.steps and restart.position < whole[-1].step:
        outcome = f"went back to step {restart.position}, and lost the intact checkpoint of step {whole[-1].step}"
    else:
        return None
    source, path = history.source(_stack_of(trial, held)), history.shorten(held.path)
    torn = Finding(kind="torn-checkpoint", message=f"killed {_describe(held, path)}{at(source)}, the job {outcome}")
    torn.job, torn.path, torn.source, torn.runs = restart.terms.main.job, path, source, [trial.name]
    torn.ranks, torn.nodes = [rank for rank in [history.actor(held).rank] if rank is not None], [held.node]
    torn.consequences = [failure.message.partition(COULD_NOT_GO_ON)[2] or failure.message] if failure else []
    torn.fix = (
        "write the whole checkpoint under a name that resuming ignores, rename it into place with `os.replace` once "
        "every rank is done, and only then remove the old one"
    )
    return torn


def _stack_of(trial: Trial, held: SaveHeld) -> list[list[object]]:
    """The opening of a file has the line that saves. Its closing may come later, and a kill may come before it."""
    changes = (*trial.run.history.of(FileChanged), *trial.restarts[0].terms.main.history.of(FileChanged))
    alike = (each for each in changes if each.stack and shape_of(each.path) == shape_of(held.path))
    return next((each.stack for each in alike), held.stack)


def _describe(held: SaveHeld, path: str) -> str:
    if held.written < held.size:
        return f"with {f'the new {path}' if held.origin else path} half written"
    return f"just before {path} was {'renamed into place' if held.origin else 'written'}"


def is_a_frameworks(trial: Trial) -> bool:
    """Whether one line of the job's both trains and saves, as `trainer.fit()` does. Then the user wrote no save."""
    history = trial.run.history
    frame = history.user_frame(_stack_of(trial, history.of(SaveHeld)[0]))
    trained_at = (loss.stack for each in trial.restarts[0].terms.main.trainees for loss in each.losses[:1])
    return frame is not None and any(frame == history.user_frame(each) for each in trained_at)
