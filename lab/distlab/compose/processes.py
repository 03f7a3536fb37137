"""A scenario's jobs as plain command lines: what its launchers start, less the lab's own parts."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any

from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.connection import Connection
from distlab.history.history import History
from distlab.launchers.base import Layout, make_launcher
from distlab.protocol.events import RunStarted
from distlab.scenario.model.scenario import Scenario


@dataclass
class Processes:
    """In the form that `node.py` reads."""

    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: dict[str, list[str]] = field(default_factory=dict)
    """By node."""
    files: dict[str, str] = field(default_factory=dict)

    def add(self, job: str, node: str, argv: list[str], env: dict[str, str], **settings: Any) -> None:
        entry = self.jobs.setdefault(job, {"processes": 0} | {key: value for key, value in settings.items() if value})
        entry["processes"] += 1
        words = [job, *(f"{name}={value}" for name, value in env.items()), "--", *argv]
        self.lines.setdefault(node, []).append(shlex.join(words))


class _NoAgents(Connection):
    def tell(self, *_: Any, **__: Any) -> None:
        """Launchers write their helpers into nodes, and these nodes will have none of them."""


def plan_processes(scenario: Scenario, gpus_per_node: int, home: str) -> Processes:
    """The scenario has no conditions. Raises ScenarioError for a job that cannot run without the lab."""
    processes = Processes()
    for name, job in scenario.jobs.items():
        launcher = make_launcher(_layout(scenario, name, gpus_per_node, home))
        after, services = [job.after] if job.after else [], list[str]()
        for start in launcher.plain_starts():
            env = {key: value for key, value in start.env.items() if not key.startswith("DISTLAB_")} | job.env
            if start.ready_line is None:
                ready = job.ready and job.ready.model_dump(exclude_none=True)
                settings = {"after": after + services, "background": job.background, "ready": ready}
                processes.add(name, start.node, start.argv, env, **settings)
            else:
                service = f"{name}+{job.launcher}@{start.node}"
                settings = {"after": after + services[:1], "background": True, "ready": {"output": start.ready_line}}
                processes.add(service, start.node, start.argv, env, **settings)
                services.append(service)
        processes.files |= launcher.plain_files()
    return processes


def _layout(scenario: Scenario, name: str, gpus_per_node: int, home: str) -> Layout:
    nodes, history = scenario.cluster.node_names, History()
    history.add(RunStarted(runtime="compose", seed=0, project=scenario.project, home=home))
    return Layout(
        name=name,
        scenario=scenario,
        ranks=ConditionEffects(scenario, seed=0).place_ranks(scenario.ranks_by_node(name)),
        addresses={node: f"${{ADDRESS_{node}}}" for node in nodes},
        hosts={node: node for node in nodes},
        gpus=dict.fromkeys(nodes, gpus_per_node),
        python="python",
        is_warm=False,
        history=history,
        connection=_NoAgents({}),
        start=lambda _: None,
    )
