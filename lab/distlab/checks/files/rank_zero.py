"""The `rank_zero_only` check: rank 0 wrote the dumps, and no one else touched them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from pydantic import ConfigDict, RootModel, model_validator

from distlab.base.words import name_ranks
from distlab.checks.base import Check, Outcome
from distlab.checks.naming_ranks import VERBS, at, nodes_of, ranks_of
from distlab.history.file_lives import FileLife
from distlab.history.history import History
from distlab.history.observations import WatchFiles
from distlab.history.result import Finding, Reason
from distlab.history.roster import Actor
from distlab.history.runs import Runs
from distlab.protocol.events import FileChanged
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.parts import Part, Text
from distlab.scenario.model.problems import Keys
from distlab.scenario.model.scenario import Scenario


class RankZeroOnly(Part):
    """A file may spell this as a bare pattern."""

    path: Text
    job: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_pattern(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class Dumps(RootModel[list[RankZeroOnly]]):
    model_config = ConfigDict(frozen=True, defer_build=True)


class RankZeroOnlyCheck(Check):
    name = "rank_zero_only"
    description = "Patterns of files that rank 0 must write, and no other rank may."
    Settings = Dumps
    kinds = (
        FindingKind("non-zero-writer", "a rank other than 0 changed one of the files", repeats_per_file=True),
        FindingKind("dump-missing", "rank 0 wrote no file that matches a pattern"),
    )
    findings_outlast_losses = True

    def parts_with_names(self, settings: Dumps) -> list[tuple[Keys, object]]:
        return [((index,), entry) for index, entry in enumerate(settings.root)]

    def fit_settings(self, settings: Dumps, scenario: Scenario) -> Dumps | None:
        kept = [entry for entry in settings.root if entry.job in (None, *scenario.jobs)]
        return Dumps(kept) if kept else None

    def amend_schema(self, parts: dict[str, Any]) -> None:
        parts["RankZeroOnly"] = {"anyOf": [{"type": "string"}, parts["RankZeroOnly"]]}

    def observe(self, settings: Dumps) -> list[WatchFiles]:
        return [WatchFiles(entry.path) for entry in settings.root]

    def needs(self, settings: Dumps) -> list[type[Message]]:
        return [FileChanged]

    def judge(self, settings: Dumps, runs: Runs) -> Outcome:
        scenario, history = runs.main.scenario, runs.main.history
        outcome, written = Outcome(), set()
        intrusions: dict[tuple[str, str], list[FileChanged]] = defaultdict(list)
        lives = runs.main.file_lives
        changes = [event for event in lives.changes if event.how in VERBS and not event.failed]
        for entry in settings.root:
            own = set()
            for event in (each for each in changes if history.matches(entry.path, each.path)):
                actor = history.actor(event)
                if _may_write(entry, actor):
                    own.update([event.path] if event.how not in ("remove", "move") else [])
                elif actor.role != "launcher" and event not in intrusions[actor.job, event.path][-1:]:
                    intrusions[actor.job, event.path].append(event)
            for life in (each for each in lives.by_place.values() if each.unattributed):
                if history.matches(entry.path, life.path):
                    _judge_unseen(entry, history, life, outcome, intrusions)
            written |= own
            if not own:
                _judge_missing(history, _dump_missing(scenario, history, entry, changes), outcome)
        outcome.findings = [_intrusion(history, job, path, events) for (job, path), events in intrusions.items()]
        patterns = ", ".join(entry.path for entry in settings.root)
        outcome.summary = f"rank 0 alone wrote {patterns} ({len(written)} file{'s' * (len(written) != 1)})"
        return outcome


def _may_write(entry: RankZeroOnly, actor: Actor) -> bool:
    return actor.rank == 0 and entry.job in (None, actor.job)


def _judge_unseen(
    entry: RankZeroOnly,
    history: History,
    life: FileLife,
    outcome: Outcome,
    intrusions: dict[tuple[str, str], list[FileChanged]],
) -> None:
    """A file changed while several ranks had it open for update."""
    actors = list(map(history.actor, life.unattributed))
    if any(_may_write(entry, actor) for actor in actors):
        text = (
            f"{name_ranks(ranks_of(actors))} had {history.shorten(life.path)} open for update while it changed, and "
            "the lab could not see which wrote it; open it read-only on the other ranks"
        )
        outcome.unknown.append(Reason("evidence-lost", text))
    else:
        intrusions[actors[0].job, life.path] += life.unattributed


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


def _judge_missing(history: History, missing: Finding, outcome: Outcome) -> None:
    ending = history.ending(missing.job or "")
    if ending and ending.how == "until":
        text = (
            f"rank 0 had written no file that matches {missing.path} when `until` stopped the job; "
            f"{missing.evidence[0]}. Stop it after its first save, or correct the pattern"
        )
        outcome.unknown.append(Reason("not-reached", text))
    else:
        outcome.absences.append(missing)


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


def rank_zero_patterns(scenario: Scenario) -> list[str]:
    dumps = scenario.checks.get(RankZeroOnlyCheck.name)
    return [entry.path for entry in dumps.root] if isinstance(dumps, Dumps) else []
