"""The `ports` check: ranks listen only where they may, and let go when they end."""

from __future__ import annotations

from collections import defaultdict

from pydantic import Field

from distlab.checks.base import Check, Outcome
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.runs import Runs
from distlab.protocol.events import Bound, Listened, StillListening
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.parts import Part, PortRange, has_port


class Ports(Part):
    allowed: list[PortRange] | None = Field(None, description="Ports, and ranges such as 10002-19999.")


class PortsCheck(Check):
    name = "ports"
    description = "Which ports ranks may listen on."
    Settings = Ports
    kinds = (
        FindingKind("port-leak", "a process of the job still listened after the job had ended", is_about_a_port=True),
        FindingKind("port-not-allowed", "a rank listened on a fixed port that is not allowed", is_about_a_port=True),
    )
    is_default = True

    def needs(self, settings: Ports) -> list[type[Message]]:
        # Only `Bound` tells a port that the kernel handed out from a fixed one.
        return [Listened, StillListening, *([] if settings.allowed is None else [Bound])]

    def judge(self, settings: Ports, runs: Runs) -> Outcome:
        history = runs.main.history
        allowed = settings.allowed
        fixed = _fixed_listeners(history)
        outcome = Outcome(findings=[_leak(history, event) for event in history.of(StillListening)])
        forbidden: dict[tuple[str, int], list[Listened]] = defaultdict(list)
        for event in fixed:
            actor = history.actor(event)
            if allowed is not None and actor.role != "launcher" and not has_port(allowed, event.port):
                forbidden[actor.job, event.port].append(event)
        for (job, port), events in forbidden.items():
            actors, source = [history.actor(each) for each in events], history.source(events[0].stack)
            message = f"{actors[0]} listened on port {port}{at(source)}, which is not among the allowed ports"
            finding = Finding(kind="port-not-allowed", message=message, job=job, port=port, source=source)
            finding.ranks, finding.nodes, finding.time = ranks_of(actors), nodes_of(actors), events[0].time
            finding.evidence = [f"allowed: {', '.join(map(str, allowed or [])) or 'none'}"]
            finding.fix = "bind port 0 and let the kernel choose, or add the port to checks.ports.allowed"
            outcome.findings.append(finding)
        ports = sorted({event.port for event in fixed if history.actor(event).role != "launcher"})
        used = f"fixed ports were {', '.join(map(str, ports[:8]))}" if ports else "no rank took a fixed port"
        if not ports and fixed:
            used = f"only launchers took a fixed port: {', '.join(map(str, sorted({x.port for x in fixed})[:8]))}"
        outcome.summary = f"{used}{', all allowed' if allowed is not None and ports else ''}; none was left open"
        return outcome


def _fixed_listeners(history: History) -> list[Listened]:
    """A port that the kernel handed out is not fixed, even when a rank binds it again by its number."""
    handed_out: dict[int, float] = {}
    for event in history.of(Bound):
        if not event.requested and not event.error:
            handed_out.setdefault(event.port, event.time)
    return [
        each for each in history.of(Listened) if each.requested and handed_out.get(each.port, each.time) >= each.time
    ]


def _leak(history: History, event: StillListening) -> Finding:
    actor, process = history.actor(event), history.roster.processes[event.process]
    listened = next((each for each in history.of(Listened) if (each.node, each.port) == (event.node, event.port)), None)
    source = history.source(listened.stack) if listened else None
    return Finding(
        kind="port-leak",
        message=f"a process that {actor} started still listens on port {event.port}, 5 s after the job ended",
        job=actor.job,
        ranks=ranks_of([actor]),
        nodes=[event.node],
        port=event.port,
        source=source,
        time=event.time,
        evidence=[f"the process is `{' '.join(process.argv)[:200]}`"],
        fix="stop the child and wait for it before the rank exits",
    )
