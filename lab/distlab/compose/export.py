"""Writes a scenario's Compose file, which begins by saying how to run it and what it leaves out."""

from __future__ import annotations

import io
import os
import shlex
import sys
import textwrap
from pathlib import Path

from ruamel.yaml import YAML

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.cluster.disks import require_mounts
from distlab.cluster.images import bundled_build, image_source
from distlab.cluster.project_scan import scan_project
from distlab.compose.document import Setting, compose_document
from distlab.scenario.matrix import cells, select_cell
from distlab.scenario.model.conditions import SharedDisk
from distlab.scenario.model.scenario import Scenario

_SIGNATURE = "# Written by `distlab compose`."
_DEFAULT_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")


def export(scenario: Scenario, caller: Caller, out: Path | None = None, cell: str | None = None) -> str:
    """Writes `out`, by default compose.yaml, and returns what to tell the user. For `-` that is the file itself."""
    path = out or Path(_DEFAULT_NAMES[0])
    if path.is_dir():
        path /= _DEFAULT_NAMES[0]
    chosen = select_cell(cells(scenario), cell or 0)
    scenario, home = chosen.scenario, caller.home_in_nodes
    require_mounts(scenario, home)
    folder, run_folders = os.path.realpath(path.parent), scan_project(scenario.project).run_folders
    source = image_source(scenario) or (bundled_build(scenario) if sys.platform != "linux" else None)
    setting = Setting(folder, source, scenario.project, home, run_folders)
    text = render(scenario, setting, caller, chosen.name)
    if str(path) == "-":
        return text
    try:
        _require_ours([path] if out == path else [path.with_name(name) for name in _DEFAULT_NAMES])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ScenarioError(f"cannot write {path}: {error.strerror}") from None
    flag = "" if str(path) in _DEFAULT_NAMES else f" -f {shlex.quote(str(path))}"
    run = f"Wrote {path}. Run it with: docker compose{flag} up"
    return "\n".join([run, *_caveats(scenario, setting, chosen.name)]) + "\n"


def _require_ours(paths: list[Path]) -> None:
    """Compose takes compose.yaml before its other names, so writing one would also hide those."""
    for path in paths:
        if path.is_file() and (old := path.read_bytes()).strip() and not old.startswith(_SIGNATURE.encode()):
            raise ScenarioError(f"{path} is there already, and distlab did not write it; name another file with --out")


def render(scenario: Scenario, setting: Setting, caller: Caller, cell: str = "") -> str:
    usage = "`docker compose up` runs the jobs without distlab, and `docker compose down -v` removes what they left."
    paragraphs = [f"{usage} Every node exits with 0 only if all jobs succeed.", *_caveats(scenario, setting, cell)]
    lines = [line for each in paragraphs for line in ["", *textwrap.wrap(ascii(each)[1:-1].replace("\\'", "'"), 116)]]
    yaml, body = YAML(), io.StringIO()
    # Compose reads `on` and `1:2` as YAML 1.1 does in places, so such strings must be quoted.
    yaml.version, yaml.width = (1, 1), 1 << 20
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(compose_document(scenario, setting, caller), body)
    header = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return f"{_SIGNATURE}\n{header}{body.getvalue().partition('---' + chr(10))[2]}"


def _caveats(scenario: Scenario, setting: Setting, cell: str) -> list[str]:
    cluster, jobs = scenario.cluster, scenario.jobs.values()
    conditions = [each for each in cluster.conditions if not isinstance(each, SharedDisk)]
    lost = {
        "all watching and checks": True,
        "the conditions": conditions,
        "the faults": scenario.faults,
        "`until`, so the jobs run on": scenario.until or any(job.until for job in jobs),
        "the warm start": scenario.warm,
        "the simulated GPUs": cluster.gpus == "simulated",
        "GPUs, unless a count is given": cluster.gpus == "auto",
        "writing to `mounts`": cluster.mounts,
        f"every cell of the matrix but {cell}": cell,
    }
    caveats = [f"Left out: {'; '.join(what for what, is_lost in lost.items() if is_lost)}."]
    if setting.source is None:
        caveats.append(
            "The nodes use this machine's system and Python. For a file that runs elsewhere, give --image or --build."
        )
    if passed := sorted({name for job in jobs for name in job.pass_env}):
        caveats.append(f"Taken from the environment of whoever runs it: {', '.join(passed)}.")
    return caveats
