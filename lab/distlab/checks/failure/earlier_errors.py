"""Exceptions that ended no rank: evidence if the job then failed, and notes if it did not."""

from __future__ import annotations

from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import ranks_of
from distlab.history.failed_processes import describe_exception
from distlab.history.hidden_failures import dead_threads
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.protocol.events import Caught, Raised

_MOST_SHOWN = 3


def earlier_errors(failed: FailedJob, finding: Finding) -> list[str]:
    """Dead threads, and the last exceptions that the blamed ranks caught or that ended their children."""
    history = failed.history
    end = max(finding.time or 0, failed.first.time if failed.first else 0)
    of_children = [each for each in history.of(Raised) if each.fatal]
    of_children = [each for each in of_children if not history.roster.processes[each.process].identity]
    caught = [each for each in history.of(Caught) if each.how in ("exit", "logged")]
    blamed = [actor for rank, actor in failed.ranks.items() if rank in finding.ranks]
    errors = [each for each in (*caught, *of_children) if history.actor(each) in blamed and each.time <= end]
    errors = [each for each in sorted(errors, key=lambda each: -each.time) if history.user_frame(each.stack)]
    told = "\n".join([finding.message, *finding.evidence])
    lines = {
        describe_exception(history, each): _describe(history, each)
        for each in [*dead_threads(history, failed.job), *errors]
    }
    return [line for exception, line in lines.items() if exception not in told][:_MOST_SHOWN]


def survived_errors(history: History, job: str) -> list[Note]:
    by_place: dict[tuple[str, str | None], list[Raised]] = {}
    for each in dead_threads(history, job):
        by_place.setdefault((each.type, history.source(each.stack)), []).append(each)
    return [
        Note(
            kind="dead-thread",
            message=f"{_describe(history, alike[0])}; the job went on without it",
            job=job,
            ranks=ranks_of(map(history.actor, alike)),
        )
        for alike in list(by_place.values())[:_MOST_SHOWN]
    ]


def _describe(history: History, error: Raised) -> str:
    actor, exception = history.actor(error), describe_exception(history, error)
    if isinstance(error, Caught):
        return f"{actor} had caught {exception}"
    return f"{f'the thread {error.thread}' if error.thread else 'a child'} of {actor} had died of {exception}"
