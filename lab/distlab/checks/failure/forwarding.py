"""Variables that were set where `ssh` was called, and so never reached the ranks behind it."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.history import History
from distlab.history.logins import login_behind
from distlab.history.result import Finding, Note
from distlab.history.roster import Process
from distlab.protocol.events import Missed, Unforwarded
from distlab.protocol.launched_ranks import program_of
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.scenario import Scenario

UNFORWARDED = FindingKind(
    "unforwarded-variable", "a rank lacked an environment variable that ssh did not pass on", moves_with_shape=True
)
_MOST_NOTES = 5


def unforwarded_variable(failed: FailedJob) -> Finding | None:
    history, first, lacks = failed.history, failed.first, failed.history.of(Unforwarded)
    if first is None or not (name := next((x.name for x in lacks if x.process == first.process.id), None)):
        return None
    victims = [history.actor(each) for each in lacks if each.name == name]
    looks = [each for each in history.of(Missed) if each.name == name and history.actor(each) == first.actor]
    source = history.source(looks[-1].stack if looks else first.stack)
    who = first.actor if login_behind(history, first.process, name) else f"a command that {first.actor} ran over ssh"
    return failed.finding(
        UNFORWARDED.name,
        f"{who} wanted the variable {name}{at(source)}, which {_fate(history, first.process, name)}",
        victims,
        source=source,
        time=first.time,
        evidence=[f"{first.actor} {first.describe()}", *([] if first.exception else first.errors[-1:])],
        fix=_cure(first.process, name),
    )


def forwarding_notes(scenario: Scenario, history: History, job: str) -> list[Note]:
    """Ranks that looked for such a variable and went on without it. Libraries set and look for many of their own."""
    settings, fatal = scenario.jobs[job], {each.name for each in history.of(Unforwarded)}
    looks: dict[str, list[Missed]] = defaultdict(list)
    for miss in history.of(Missed):
        actor, process = history.actor(miss), history.roster.processes[miss.process]
        is_of_a_rank = miss.what == "variable" and actor.job == job and actor.rank is not None
        if is_of_a_rank and miss.name not in fatal and login_behind(history, process, miss.name):
            if miss.name in (*settings.env, *settings.pass_env) or _is_jobs_own_look(history, miss):
                looks[miss.name].append(miss)
    notes = []
    for name, misses in list(looks.items())[:_MOST_NOTES]:
        ranks, process = ranks_of(map(history.actor, misses)), history.roster.processes[misses[0].process]
        message = (
            f"{name_ranks(ranks)} went on without the variable {name}{at(history.source(misses[0].stack))}, which "
            f"{_fate(history, process, name)}; {_cure(process, name)}"
        )
        notes.append(Note(kind=UNFORWARDED.name, message=message, job=job, ranks=ranks))
    return notes


def _is_jobs_own_look(history: History, miss: Missed) -> bool:
    frame = history.user_frame(miss.stack)
    return frame is not None and not any("-packages/" in each[0] for each in miss.stack[miss.stack.index(frame) :])


def _fate(history: History, process: Process, name: str) -> str:
    login = login_behind(history, process, name)
    origin = history.roster.processes[login.caller] if login else process
    return f"was set on {origin.node} and not passed on by ssh"


def _cure(process: Process, name: str) -> str:
    programs = {program_of(each.argv) for each in process.lineage()}
    if "deepspeed.launcher.launch" in programs:
        return f"put {name}=... in the file .deepspeed_env"
    if programs & {"prted", "orted"}:
        return f"give mpirun `-x {name}`"
    return f'set it in the remote command, as in ssh HOST "{name}=${name} ..."'
