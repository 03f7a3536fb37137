"""Notes on pods: what was not imitated, restarts, and files that a restart loses."""

from __future__ import annotations

from distlab.base.paths import is_within
from distlab.base.words import counted
from distlab.checks.failure.pod_gaps import pods_of
from distlab.history.failed_processes import describe_exception
from distlab.history.history import History
from distlab.history.result import Note
from distlab.history.roster import Process
from distlab.protocol.events import FileKept, Raised
from distlab.scenario.model.scenario import Scenario


def pod_notes(scenario: Scenario, history: History, job: str) -> list[Note]:
    if (pods := pods_of(scenario, job)) is None:
        return []
    notes = [Note(kind="not-imitated", message=gap.message, job=job) for gap in pods.gaps]
    if pods.is_reshaped(ranks := scenario.ranks_by_node(job)) and history.run.variant is None:
        planned = f"{counted(sum(pod.ranks for pod in pods.members), 'rank')} in {counted(len(pods.members), 'pod')}"
        message = f"the {pods.kind} has {planned}, and ran with {sum(ranks.values())} in {len(ranks)}"
        notes.append(Note(kind="reshaped", message=message, job=job))
    replaced = [each for each in history.roster.principals(job) if each.has_successor and history.has_failed(each)]
    by_node = pods.on_nodes(scenario.cluster.nodes)
    for process in sorted(replaced, key=lambda each: each.ended)[: len(by_node)]:
        message = f"the pod {by_node[process.node].hostname} was restarted after {_why_it_ended(history, process)}"
        notes.append(Note(kind="restart", message=message, job=job))
    if replaced or scenario.faults or scenario.audit or scenario.checks.get("resume"):
        notes += _files_on_no_volume(scenario, history, job)
    return notes


def is_on_no_volume(scenario: Scenario, history: History, path: str) -> bool:
    """Whether a file is among a container's own, which no restart keeps."""
    volumes = [*history.run.shared, *map(history.absolute, scenario.cluster.private)]
    return scenario.cluster.pods is not None and not any(is_within(path, each) for each in volumes)


def _files_on_no_volume(scenario: Scenario, history: History, job: str) -> list[Note]:
    kept = (each.path for each in history.of(FileKept) if is_within(each.path, history.run.project))
    lost = sorted({path for path in kept if is_on_no_volume(scenario, history, path)})
    if not lost:
        return []
    others = f" and {counted(len(lost) - 1, 'other file')}" if len(lost) > 1 else ""
    message = f"no volume holds {history.shorten(lost[0])}{others}, so a pod that starts again has lost that"
    return [Note(kind="no-volume", message=message, job=job, path=history.shorten(lost[0]))]


def _why_it_ended(history: History, container: Process) -> str:
    inside = (each for each in history.of(Raised) if container in history.roster.processes[each.process].lineage())
    if error := next((each for each in inside if each.fatal), None):
        return f"{history.actor(error)} raised {describe_exception(history, error)}"
    return f"it exited with status {container.exit.status if container.exit else None}"
