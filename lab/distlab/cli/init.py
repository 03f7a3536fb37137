"""`distlab init`."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from distlab.base.errors import ScenarioError
from distlab.base.paths import shorten
from distlab.base.words import one_of
from distlab.cli.commas import question_paths
from distlab.cli.options import Request, takes_scenario
from distlab.cli.publishing import say
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.document import document_of
from distlab.scenario.model.registry import LAUNCHERS, traits_of
from distlab.scenario.model.scalars import is_always_text
from distlab.scenario.model.scenario import Scenario

_USUAL_SCRIPTS = ("train.py", "main.py", "src/train.py", "scripts/train.py", "run.py", "train*.py")
_COMMENT_COLUMN = 44
# For each section, its keys with an example and a remark. A key that was not chosen is written as a comment.
Hints = dict[str, tuple[str, str]]
_CLUSTER: Hints = {
    "nodes": ("", "node0, node1, ..."),
    "shared": ("[data]", "folders on one disk for all nodes; the rest is private to each"),
    "mounts": ('["~/.cache/huggingface"]', "more of your folders, copy-on-write"),
    "hide": ("[out]", "files that no node sees, such as an earlier run's output"),
    "conditions": ("[port-thief]", "what is true of your real cluster"),
    "gpus": ("simulated", "for code that needs CUDA, on a machine without it"),
}
_JOB: Hints = {
    "command": ("", "what one rank runs, with no torchrun before it"),
    "launcher": ("", one_of(LAUNCHERS)),
    "ranks_per_node": ("", "two tell the global rank from the local one"),
    "env": ("{LOG_EVERY: 1}", "nodes do not inherit your variables"),
    "pass_env": ("[HF_TOKEN]", "except these, whose values are never stored"),
}
_CHECKS: Hints = {
    "rank_zero_only": ('["out/*.pt"]', "rank 0 must write these, and no other rank may"),
    "metrics": ("[{published: {json: out/metrics.json, key: val_loss}, equals: single_process}]", ""),
    "ports": ("{allowed: [29500]}", "the fixed ports on which ranks may listen"),
    "replicas": ("false", "if each rank is meant to train a model of its own"),
}
_TOP: Hints = {
    "until": ('"step 20"', "stop a long job at this line of output, and judge it so far"),
    "matrix": ("{cluster.nodes: [2, 3]}", "one run for each value"),
    "timeout": ("10m", "the limit for the whole run"),
}


@takes_scenario
def init_command(
    request: Request,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented scenario.yaml for your project.

    SCENARIO is the folder or the file to write. The options and COMMAND are those of `run`, and go into the file.
    """
    named = Path(request.source or ".").expanduser()
    file = named if named.suffix in (".yaml", ".yml") else named / "scenario.yaml"
    if not file.parent.is_dir():
        raise ScenarioError(f"{file.parent} is not a folder; name your project's folder, or put the command after --")
    script = next((path for name in _USUAL_SCRIPTS for path in sorted(file.parent.glob(name))), None)
    guess = ["python", script.relative_to(file.parent).as_posix() if script else "train.py"]
    scenario = _load(dataclasses.replace(request, command=request.command or guess), file.parent)
    question_paths(request.options, scenario.project)
    try:
        with file.open("w" if force else "x", encoding="utf-8") as written:
            written.write("".join(f"{line}\n" for line in _lines(scenario, file.parent)))
    except FileExistsError:
        raise ScenarioError(f"{file} exists already; --force replaces it") from None
    except OSError as error:
        raise ScenarioError(f"cannot write {file}: {error.strerror}") from None
    say(f"Wrote {file}.")
    if not request.command:
        say(f"Its command is {'a guess' if script else 'an example'}, `{shlex.join(guess)}`: check it first.")
    say(f"Next: {shlex.join(['distlab', 'run', str(file)])}")


def _load(request: Request, folder: Path) -> Scenario:
    launcher = request.options.get("launcher")
    shape = {} if launcher in LAUNCHERS and traits_of(launcher).fixes_shape else {"ranks_per_node": 2}
    overrides = Overrides.from_options(command=request.command, **(shape | request.options))
    return load_scenario({"jobs": {"main": {}}}, overrides, base=folder)


def _lines(scenario: Scenario, folder: Path) -> Iterator[str]:
    document = document_of(scenario)
    if document.pop("project") != str(folder.resolve()):
        document["project"] = scenario.project
    cluster = {"nodes": scenario.cluster.nodes} | document.pop("cluster", {})
    if scenario.cluster.build:
        cluster["build"] = shorten(scenario.cluster.build, scenario.project)
    yield "# This project on a simulated cluster. `distlab run` runs it, and `distlab schema` describes every key."
    yield "cluster:"
    yield from _section(cluster, _CLUSTER, "  ")
    yield from ("", "jobs:")
    for name, written in document.pop("jobs").items():
        job = scenario.jobs[name]
        is_simple = all(re.fullmatch(r"[\w./=:,+$-]+", word) for word in job.argv)
        chosen = {"launcher": job.launcher, "command": " ".join(job.argv) if is_simple else job.argv}
        yield f"  {name}:"
        yield from _section({"ranks_per_node": job.ranks_per_node} | written | chosen, _JOB, "    ")
    yield from ("", "# Every run is checked for crashes, hangs, clashing writes and port trouble. These are extra.")
    yield "checks:"
    yield from _section(document.pop("checks", {}), _CHECKS, "  ")
    yield ""
    yield from _section(document, _TOP, "")


def _section(values: dict[str, Any], hints: Hints, indent: str) -> Iterator[str]:
    for key in {**hints, **values}:
        example, remark = hints.get(key, ("", ""))
        line = f"{indent}{key}: {_spell(values[key])}" if key in values else f"{indent}# {key}: {example}"
        yield f"{line:{_COMMENT_COLUMN}}  # {remark}" if remark else line


def _spell(value: Any) -> str:
    """YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spell(key)}: {_spell(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spell, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"[\w./]([\w./ =$-]*\w)?", value) and is_always_text(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
