"""A scenario's jobs as plain command lines: what its launchers start, less the lab's own parts."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from distlab.base.errors import ScenarioError
from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.connection import Connection
from distlab.history.history import History
from distlab.launchers.base import Layout, Start
from distlab.launchers.registry import make_launcher
from distlab.protocol.events import RunStarted
from distlab.protocol.node_paths import kit_command
from distlab.scenario.model.scenario import Scenario

_PYTHON = "python"
# A rank's own variables, such as $LOCAL_RANK, exist only once torchrun has started it.
_EXPAND = "import os, sys; a = [*map(os.path.expandvars, sys.argv[1:])]; os.execvp(a[0], a)"
_DHT_ROOT = (
    "import hivemind, json, sys; dht = hivemind.DHT(**json.loads(sys.argv[1]), start=True); "
    'print("root at", *dht.get_visible_maddrs()); dht.join()'
)
_READY_LINES = {"ray": "Ray runtime started", "hivemind": r"root at (?P<INITIAL_PEERS>\S+)"}
_NOT_CARRIED = ("DISTLAB_", "SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID")


@dataclass
class Processes:
    """In the form that `node.py` reads."""

    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: dict[str, list[str]] = field(default_factory=dict)
    """By node."""

    def add(self, job: str, node: str, argv: list[str], env: dict[str, str], **settings: Any) -> None:
        entry = self.jobs.setdefault(job, {"processes": 0} | {key: value for key, value in settings.items() if value})
        entry["processes"] += 1
        words = [job, *(f"{name}={value}" for name, value in env.items()), "--", *argv]
        self.lines.setdefault(node, []).append(shlex.join(words))


class _NoAgents(Connection):
    def tell(self, *_: Any, **__: Any) -> None:
        """Launchers write their helpers into nodes, and these nodes will have none of them."""

    def ask_each(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


def plan_processes(scenario: Scenario, gpus_per_node: int) -> Processes:
    """The scenario has no conditions. Raises ScenarioError for a job that cannot run without the lab."""
    processes = Processes()
    for name, job in scenario.jobs.items():
        if job.launcher == "sbatch":
            raise ScenarioError(
                f"job {name} is a batch script, and its srun is the lab's; "
                "export the command that srun runs, with --launcher slurm"
            )
        starts = make_launcher(_layout(scenario, name, gpus_per_node)).launch()
        after, services = [job.after] if job.after else [], list[str]()
        for start in (each for each in starts if isinstance(each, Start)):
            env = {key: value for key, value in start.env.items() if not key.startswith(_NOT_CARRIED)}
            if "RAY_AUTH_TOKEN" in env:
                # A file that is passed around can hold no secret, and the network leads nowhere.
                env["RAY_AUTH_TOKEN"] = "0" * 64
            if job.launcher == "hivemind":
                env.pop("INITIAL_PEERS", None)
            env |= job.env
            if start.is_command or job.launcher == "torchrun":
                argv = _unwrapped(start.argv) if start.is_command else _torchrun(start)
                ready = job.ready and job.ready.model_dump(exclude_none=True)
                settings = {"after": after + services, "background": job.background, "ready": ready}
                processes.add(name, start.node, argv, env, **settings)
            else:
                argv = _ray(start) if job.launcher == "ray" else [_PYTHON, "-c", _DHT_ROOT, start.argv[-1]]
                sign = _READY_LINES[job.launcher]
                service = f"{name}+{job.launcher}@{start.node}"
                settings = {"after": after + services[:1], "background": True, "ready": {"output": sign}}
                processes.add(service, start.node, argv, env, **settings)
                services.append(service)
    return processes


def _layout(scenario: Scenario, name: str, gpus_per_node: int) -> Layout:
    nodes, history = scenario.cluster.node_names, History()
    history.add(RunStarted(runtime="compose", seed=0, project=scenario.project, home="/"))
    return Layout(
        name=name,
        scenario=scenario,
        ranks=ConditionEffects(scenario, seed=0).place_ranks(scenario.ranks_by_node(name)),
        addresses={node: f"${{ADDRESS_{node}}}" for node in nodes},
        hosts={node: node for node in nodes},
        gpus=dict.fromkeys(nodes, gpus_per_node),
        python=_PYTHON,
        is_warm=False,
        history=history,
        connection=_NoAgents({}),
        start=lambda _: None,
    )


def _unwrapped(argv: list[str]) -> list[str]:
    """A command less the module of the lab's that would start it."""
    wrapper = kit_command(_PYTHON, "")
    return argv[len(wrapper) :] if argv[: len(wrapper) - 1] == wrapper[:-1] else argv


def _torchrun(start: Start) -> list[str]:
    split = start.argv.index("--no-python")
    flags = [word for word in start.argv[:split] if word.startswith("--")]
    _mode, *command = _unwrapped(start.argv[split + 1 :])
    expander = [_PYTHON, "-c", _EXPAND] if any("$" in word for word in command) else []
    return [_PYTHON, "-m", "torch.distributed.run", *flags, "--no-python", *expander, *command]


def _ray(start: Start) -> list[str]:
    argv = ["ray", "start", "--block"]
    for name, value in json.loads(start.argv[-1]).items():
        if name == "labels" and isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        if isinstance(value, bool) and not name.startswith("include-"):
            argv += [f"--{name}"] if value else []
        elif isinstance(value, list):
            argv.append(f"--{name}={','.join(map(str, value))}")
        elif value is not None:
            argv.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return argv
