"""`stale-view`: under the condition `nfs`, a rank acted on an answer from its node's cache that was out of date."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from distlab.base.paths import is_within, shape_of
from distlab.checks.base import Outcome
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.batch_scripts import is_python
from distlab.history.failed_processes import FailedProcess, failed_processes
from distlab.history.file_lives import REMOVALS, FileLives
from distlab.history.history import History
from distlab.history.order import Moment
from distlab.history.result import Finding, Note
from distlab.history.roster import Actor
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training.reading import read_trainees
from distlab.protocol.events import CaughtUp, FileChanged, Raised, StaleAnswer
from distlab.protocol.stacks import is_import_machinery, is_library
from distlab.scenario.model.declarations import FindingKind

STALE_VIEW = FindingKind(
    "stale-view", "a rank acted on its node's cached answer about a file that another node had changed"
)
ACROSS_TRAINING = "across-training"
"""In a finding's `what`: the cache outlasted optimizer steps, which at their real number may outlast the cache."""
_WORTH_A_NOTE_S = 0.5
_FAILS_WITHIN_S = 1.0
_NOT_FOUND = "FileNotFoundError"
# These ask for a file's attributes, and use only its kind.
_TESTS = ("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "samefile")
# These work the same whatever they are told, or ask again.
_INDIFFERENT = ("realpath", "_joinrealpath", "resolve", "islink", "is_symlink", "ismount", "makedirs", "mkdir")
_GOT = {
    "missing": "was told that {path} does not exist",
    "nearly-missing": "found {path}",
    "present": "was told that {path} still exists",
    "replaced": "got the old {path}",
    "size": "was told an old size of {path}",
    "times": "was told an old time of {path}",
    "contents": "read {path} as it had been",
    "unsent": "read {path} without its latest writes",
    "handle": "lost {path}, which it had open, to a stale file handle",
}
_FIXES = {
    "missing": "let one rank look and broadcast the answer, or list the folder first, which refreshes the cache",
    "size": "open the file and ask the open file, since opening it refreshes its attributes",
    "contents": "open the file again after the other rank has closed it",
    "unsent": "close the file, or call os.fsync, before the other ranks are told to read it",
    "handle": "replace or remove the file only once no other node has it open, or write each version to a new name",
}
_FIXES |= dict.fromkeys(("present", "replaced"), _FIXES["missing"]) | {"times": _FIXES["size"]}


@dataclass
class StaleLook:
    answer: StaleAnswer
    change: FileChanged
    """The other node's, which the answer lacked."""
    is_ordered: bool
    """On a disk with no cache, the rank would have been sure to see the change."""
    caught_up: CaughtUp | None
    """The rank asked again until it got the truth."""


def stale_looks(lives: FileLives) -> list[StaleLook]:
    """The stale answers that the job may have used."""
    history, looks = lives.history, []
    later: dict[tuple[str, str], list[CaughtUp]] = defaultdict(list)
    for event in history.of(CaughtUp):
        # An import lists the folder for itself, and tells the job nothing.
        if not (event.stack and is_import_machinery(event.stack[-1][0])):
            later[event.node, event.path].append(event)
    ordered_since: dict[tuple[Actor, int], bool] = {}
    for answer in sorted(history.of(StaleAnswer), key=lambda each: each.time):
        if _may_be_used(answer) and (change := _change_behind(lives, answer)):
            key = history.actor(answer), id(change)
            ordered_since[key] = (ordered_since.get(key) and answer.changed_ago is None) or _is_ordered(
                lives, change, answer
            )
            looks.append(
                StaleLook(answer, change, ordered_since[key], _retry(lives, answer, later[answer.node, answer.path]))
            )
    return looks


def _may_be_used(answer: StaleAnswer) -> bool:
    if answer.stack and "/distlab/probe/" in answer.stack[-1][0] and not answer.is_an_open:
        return False
    inner = {name for file, _, name in answer.stack[-3:] if _is_pythons(file)}
    if inner.intersection(_INDIFFERENT):
        return False
    is_about_attributes = answer.what in ("size", "times") or (answer.what == "replaced" and not answer.is_an_open)
    return not (is_about_attributes and (inner.intersection(_TESTS) or (answer.what == "times" and "getsize" in inner)))


def _is_pythons(file: str) -> bool:
    return is_library(file) and "-packages/" not in file


def _change_behind(lives: FileLives, answer: StaleAnswer) -> FileChanged | None:
    life = lives.by_place.get(("shared", answer.path))
    changes = life.changes[: life.index_after(answer.time)] if life else []
    if answer.what in ("missing", "nearly-missing"):
        # The first that made it exist, since any later one may have come too late to count on.
        cached_at = answer.time - answer.cached_for
        made = [each for each in changes if not each.existed and not each.failed and each.time > cached_at - 1]
        changes = made or changes
    return next((each for each in reversed(changes) if each.node != answer.node and not each.failed), None)


def _is_ordered(lives: FileLives, change: FileChanged, answer: StaleAnswer) -> bool:
    history = lives.history
    writer, reader = history.actor(change), history.actor(answer)
    if writer.cohort != reader.cohort:
        processes = history.roster.processes
        if processes[change.process].ended <= processes[answer.process].started:
            return True
    # A change is dated from the opening of its file, and the write that matters may have come much later.
    changed_at = change.time if answer.changed_ago is None else max(change.time, answer.time - answer.changed_ago)
    return lives.order.is_before(Moment(writer, changed_at), Moment(reader, answer.time))


def _retry(lives: FileLives, answer: StaleAnswer, on_its_node: list[CaughtUp]) -> CaughtUp | None:
    """A later look from the same line, or before the rank had talked to anyone."""
    history, order = lives.history, lives.order
    index = bisect_right(on_its_node, answer.time, key=lambda each: each.time)
    actor = history.actor(answer)
    again = next((each for each in on_its_node[index:] if history.actor(each) == actor), None)
    if again is None:
        return None
    is_same_line = again.stack and history.source(again.stack) == history.source(answer.stack)
    return again if is_same_line or not order.has_exchanged(actor, answer.time, again.time) else None


def _is_acted_on(lives: FileLives, look: StaleLook) -> bool:
    """By a job that got to its end, which may have asked and not cared."""
    answer = look.answer
    if look.caught_up or not look.is_ordered or answer.what in ("handle", "contents", "nearly-missing"):
        return False
    call = None if answer.is_an_open else lives.order.next_collective(answer)
    if call is not None and call.operation == "broadcast":
        return False
    is_users = _is_asked_by_the_user(lives.history, answer)
    if answer.what == "times":
        return is_users and any(name in ("getmtime", "getctime") for *_, name in answer.stack)
    return answer.is_an_open or is_users


def _is_asked_by_the_user(history: History, answer: StaleAnswer) -> bool:
    if not answer.stack:
        return not is_python(history.roster.processes[answer.process])
    return history.is_user_code(next((file for file, *_ in reversed(answer.stack) if not _is_pythons(file)), ""))


def _failures_after(history: History, answer: StaleAnswer) -> list[FailedProcess]:
    """Of the process that asked, or of one that it works for, as a loader's worker does."""
    process, actor = history.roster.processes[answer.process], history.actor(answer)
    return [
        each
        for each in failed_processes(history, process.job)
        if each.time >= answer.time
        if each.process is process or (each.actor == actor and each.process in process.lineage())
    ]


def has_failed_of_it(history: History, look: StaleLook) -> bool:
    """The rank ended with the error that the answer gave it, or was still waiting for the file when it gave up."""
    if look.answer.what == "nearly-missing" or look.caught_up:
        return False
    return any(_follows_from(history, each, look) for each in _failures_after(history, look.answer))


def _follows_from(history: History, failure: FailedProcess, look: StaleLook) -> bool:
    # A wrapper such as Hydra's catches the exception, prints it and exits.
    answer, error = look.answer, failure.exception
    ending = error or failure.quitting
    if ending is None or ending.time < answer.time:
        return False
    if error and look.is_ordered and answer.what == "missing" and _names_as_missing(history, error, answer.path):
        return True
    if ending.time - answer.time >= _FAILS_WITHIN_S or failure.process.id != answer.process:
        return False
    own, at_fault = history.user_frame(answer.stack), history.user_frame(ending.stack)
    is_its_line = bool(own and at_fault and own[0] == at_fault[0] and 0 <= at_fault[1] - own[1] <= 4)
    # One line of the job, such as a call of `fit`, may hold both a harmless look and the loss of a peer.
    if not is_its_line or failure.cause == "lost-peer":
        return False
    return look.is_ordered or answer.what == "handle" or answer.time - look.change.time > _FAILS_WITHIN_S


def _names_as_missing(history: History, error: Raised, path: str) -> bool:
    """That very file, or one in that folder. A library may test for it in one place and raise in another."""
    if error.type == _NOT_FOUND and error.filename:
        return is_within(history.absolute(error.filename), path)
    # Another exception may be raised from it, or quote it, as a loader does with its worker's.
    texts = [each for each in (f"{error.type}: {error.message}", *error.causes) if _NOT_FOUND in each]
    names = (each.rstrip(".,:;") for text in texts for each in re.findall(r"""[^\s'"`]+""", text))
    return any(is_within(history.absolute(name), path) for name in names if "/" in name)


def judge_stale_views(run: Run, outcome: Outcome) -> None:
    history, lives = run.history, run.file_lives
    by_line: dict[tuple[object, ...], list[StaleLook]] = defaultdict(list)
    notes: dict[tuple[object, ...], Note] = {}
    for look in stale_looks(lives):
        answer = look.answer
        line = history.actor(answer).job, history.source(answer.stack) or shape_of(answer.path)
        if _is_acted_on(lives, look) or has_failed_of_it(history, look):
            by_line[line].append(look)
        elif line not in notes and (note := _note(history, look)):
            notes[line] = note
    for looks in by_line.values():
        # A look with no training before it shows a bug that a job of any length has.
        at_once = [look for look in looks if not _has_trained_since_cached(run, look.answer)]
        outcome.findings.append(finding := finding_for(history, [*at_once, *looks]))
        if not at_once:
            finding.what = [ACROSS_TRAINING]
            finding.evidence.append("it trained in between, so a run that trains there for over a minute is spared")
    outcome.notes += [note for line, note in notes.items() if line not in by_line]


def _has_trained_since_cached(run: Run, answer: StaleAnswer) -> bool:
    if answer.what in ("handle", "unsent") or _is_polling(run.file_lives, answer):
        return False
    try:
        trainees = [each for each in read_trainees(run) if each.actor == run.history.actor(answer)]
    except MissingEvidence:
        return False
    return any(0 < answer.time - step.time < answer.cached_for for each in trainees for step in each.steps)


def _is_polling(lives: FileLives, answer: StaleAnswer) -> bool:
    """A line that tests for a file at each step, as for one that says to stop, renews its cache all through a run."""
    history = lives.history
    if answer.is_an_open or not _is_asked_by_the_user(history, answer):
        return False
    looks = [each for each in lives.at(answer.node, answer.path).looks if each.time < answer.time]
    return all(history.source(each.stack) == history.source(answer.stack) for each in looks if each.node == answer.node)


def _what_happened(history: History, look: StaleLook) -> str:
    answer = look.answer
    got = _GOT[answer.what].format(path=history.shorten(answer.path))
    return f"{history.actor(answer)} {got}{at(history.source(answer.stack))}"


def finding_for(history: History, looks: list[StaleLook]) -> Finding:
    answer, change = looks[0].answer, looks[0].change
    writer, readers = history.actor(change), {history.actor(each.answer) for each in looks}
    verb = "removed" if change.how in (*REMOVALS, "rmdir") else "changed" if change.existed else "made"
    since = answer.time - answer.cached_for
    cache = f"{answer.node} had cached that answer at {since:.2f} s, and gave it again at {answer.time:.2f} s"
    if answer.what == "unsent":
        cache = (
            f"{change.node} had held those writes in its cache since {since:.2f} s, and the file was still open there"
        )
    elif answer.what == "handle":
        cache = (
            f"{answer.node} had last seen it at {since:.2f} s, and NFS keeps no file for another node that has it open"
        )
    return Finding(
        kind="stale-view",
        message=f"{_what_happened(history, looks[0])}, after {writer} had {verb} it",
        job=history.actor(answer).job,
        ranks=ranks_of(readers),
        nodes=nodes_of(readers),
        path=history.shorten(answer.path),
        source=history.source(answer.stack),
        time=answer.time,
        evidence=[cache, f"{writer} {verb} it at {change.time:.2f} s{at(history.source(change.stack))}"],
        fix=_FIXES[answer.what],
    )


def _note(history: History, look: StaleLook) -> Note | None:
    answer, actor = look.answer, history.actor(look.answer)
    if answer.what == "nearly-missing":
        if not look.is_ordered:
            return None
        rest = "but only by luck: its node had looked for it before, and on NFS may still believe that it is missing"
    elif look.caught_up:
        if (waited_s := look.caught_up.time - answer.time) < _WORTH_A_NOTE_S:
            return None
        rest = f"and saw the change only {waited_s:.0f} s later; to list the folder before each look ends that wait"
    elif look.is_ordered or answer.what == "handle":
        has_failed = any(each.cause == "own" for each in _failures_after(history, answer))
        then = "it failed later, though nothing shows that this was why" if has_failed else "the job went on"
        rest = f"from its node's cache, and {then}"
    else:
        return None
    message = f"{_what_happened(history, look)}, {rest}"
    return Note(
        kind="stale-view", message=message, job=actor.job, ranks=ranks_of([actor]), path=history.shorten(answer.path)
    )
