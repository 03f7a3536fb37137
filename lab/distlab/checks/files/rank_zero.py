"""The `rank_zero_only` check: rank 0 wrote the dumps, and no one else touched them."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.files.check import VERBS
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.checks.outcome import Outcome
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Actor
from distlab.protocol.events import FileChanged
from distlab.scenario.model.scenario import RankZeroOnly, Scenario


def check_rank_zero_only(scenario: Scenario, history: History) -> Outcome:
    outcome, written = Outcome(), set()
    intrusions: dict[tuple[str, str], list[FileChanged]] = defaultdict(list)
    changes = [event for event in history.of(FileChanged) if event.how in VERBS and not event.failed]
    for entry in scenario.checks.rank_zero_only:
        own = set()
        for event in (each for each in changes if history.matches(entry.path, each.path)):
            actor = history.actor(event)
            if _may_write(entry, actor):
                own.update([event.path] if event.how not in ("remove", "move") else [])
            elif actor.role != "launcher" and event not in intrusions[actor.job, event.path][-1:]:
                intrusions[actor.job, event.path].append(event)
        written |= own
        if not own:
            outcome.absences.append(_dump_missing(scenario, history, entry, changes))
    outcome.findings = [_intrusion(history, job, path, events) for (job, path), events in intrusions.items()]
    patterns = ", ".join(entry.path for entry in scenario.checks.rank_zero_only)
    outcome.summary = f"rank 0 alone wrote {patterns} ({len(written)} file{'s' * (len(written) != 1)})"
    return outcome


def _may_write(entry: RankZeroOnly, actor: Actor) -> bool:
    return actor.rank == 0 and entry.job in (None, actor.job)


def _intrusion(history: History, job: str, path: str, events: list[FileChanged]) -> Finding:
    actors = list(dict.fromkeys(map(history.actor, events)))
    first = next((event for event in events if event.stack), events[0])
    source, short = history.source(first.stack), history.shorten(path)
    ranks = ranks_of(actors)
    who = f"{name_ranks(ranks)} ({', '.join(nodes_of(actors)[:4])})" if len(ranks) > 1 else str(history.actor(first))
    is_local_zero = all(actor.local_rank == 0 and actor.rank for actor in actors)
    command = " ".join(history.roster.processes[first.process].argv)[:200]
    return Finding(
        kind="non-zero-writer",
        message=f"{who} {VERBS[first.how]} {short}{at(source)}",
        job=job,
        ranks=ranks,
        nodes=nodes_of(actors),
        path=short,
        source=source,
        time=events[0].time,
        evidence=[] if source else [f"the process was `{command}`"],
        fix="test the global rank, not the local one: every node has a local rank 0"
        if is_local_zero
        else "write it only where the global rank is 0, and make sure that the rank is known by then",
    )


def _dump_missing(scenario: Scenario, history: History, entry: RankZeroOnly, changes: list[FileChanged]) -> Finding:
    job = entry.job or scenario.main_job
    paths = (event.path for event in changes if _may_write(entry, history.actor(event)))
    others = [path for path in dict.fromkeys(map(history.shorten, paths)) if not path.startswith("/")]
    node = history.rank_nodes(job).get(0)
    return Finding(
        kind="dump-missing",
        message=f"rank 0 wrote no file that matches {entry.path}",
        job=job,
        ranks=[0],
        nodes=[node] if node else [],
        path=entry.path,
        evidence=[f"in the project it wrote {', '.join(others[:6]) or 'nothing'}"],
        fix="check that rank 0 reaches the line that saves it, and that the pattern is right",
    )
