"""Turns every metric source of a scenario into Readings, once the jobs have ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any

from distlab.base.errors import LabError
from distlab.history.history import History
from distlab.history.observations import ReadValues
from distlab.history.roster import Actor
from distlab.protocol.events import Reading
from distlab.readers.base import Unreadable
from distlab.readers.output import read_output
from distlab.readers.written import WrittenFiles
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.model.sources import Source

LogLines = Callable[[Actor], Iterable[str]]
AskNode = Callable[[str, str, dict[str, Any]], dict[str, Any]]
_Wanted = tuple[Source, Reading]


def gather_readings(
    scenario: Scenario, reads: list[ReadValues], history: History, log_lines: LogLines, ask_node: AskNode
) -> list[Reading]:
    """One Reading per source and rank. Each log is read once, and each node is asked at most once."""
    readings = []
    by_log: dict[Actor, list[_Wanted]] = defaultdict(list)
    by_node: dict[str, list[_Wanted]] = defaultdict(list)
    for source, reading in _wanted(scenario, reads, history):
        readings.append(reading)
        actor = history.rank_actors(reading.job).get(reading.rank)
        if actor is None:
            reading.status, reading.detail = "missing", f"rank {reading.rank} never ran"
            continue
        reading.node = actor.node
        if source.kind == "output":
            by_log[actor].append((source, reading))
        else:
            by_node[actor.node].append((source, reading))
    for actor, wanted in by_log.items():
        _read_log(log_lines(actor), wanted)
    if by_node:
        written = WrittenFiles(history)
        for node, wanted in by_node.items():
            _read_files(history, written, node, wanted, ask_node)
    return readings


def _wanted(scenario: Scenario, reads: list[ReadValues], history: History) -> Iterator[_Wanted]:
    seen = set()
    for read in reads:
        source, job = read.source, read.source.job or scenario.main_job
        for rank in (read.of_each_rank and sorted(history.rank_actors(job))) or [source.rank or 0]:
            if (source.identity, job, rank) not in seen:
                seen.add((source.identity, job, rank))
                yield source, Reading(source=source.identity, job=job, rank=rank)


def _read_log(lines: Iterable[str], wanted: list[_Wanted]) -> None:
    results = read_output(lines, [source.target for source, _ in wanted])
    for source, reading in wanted:
        result = results[source.target] or Unreadable("missing", "no line of its output matches")
        if isinstance(result, Unreadable):
            reading.status, reading.detail = result.status, result.detail
        else:
            reading.samples = result


def _read_files(history: History, written: WrittenFiles, node: str, wanted: list[_Wanted], ask_node: AskNode) -> None:
    reads, asked = [], []
    for source, reading in wanted:
        pattern = source.path_for(reading.rank)
        reading.status, reading.path = "missing", history.absolute(pattern)
        if request := written.request(source.kind, pattern, node):
            query = source.model_dump(mode="json", include={"key", "step", "where", "context"})
            reads.append({"kind": source.kind, "query": {**query, "run_began": _began(history)}, **request})
            asked.append(reading)
    try:
        results = ask_node(node, "distlab.readers.in_node", {"reads": reads})["results"] if reads else []
    except LabError as error:
        results = [{"status": "unknown", "detail": f"{node} could not be read: {error}"}] * len(reads)
    for reading, result in zip(asked, results, strict=True):
        reading.status, reading.detail = result["status"], result["detail"]
        reading.path, reading.samples = result.get("path") or reading.path, result.get("samples", [])
        reading.blanks, reading.near_misses = result.get("blanks", []), result.get("near_misses", [])
        reading.lenient_samples = result.get("lenient_samples", [])
    for source, reading in wanted:
        if reading.status == "missing" and not reading.detail:
            reading.detail = written.why_missing(source.kind, source.path_for(reading.rank), node)


def _began(history: History) -> float | None:
    try:
        return datetime.fromisoformat(history.run.started_at.replace("Z", "+00:00")).timestamp()
    except ValueError:
        return None
