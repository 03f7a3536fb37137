"""`distlab doctor`."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import typer

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.cli.options import RuntimeOption
from distlab.cli.publishing import say
from distlab.runtimes.base import NeedsImage
from distlab.runtimes.registry import candidates, is_spread, make_runtime, to_look_at
from distlab.scenario.model.registry import installed_checks

# Whether it is there, its name, and what to know about it.
Row = tuple[bool, str, str]


def doctor_command(runtime: RuntimeOption = None) -> None:
    """Say what works on this machine, and how to get the rest.

    Each runtime is tried with a small cluster. The exit status is 3 if none works.
    """
    from distlab.cli.extras import extras

    names = to_look_at(runtime, Caller.now())
    chosen = candidates(runtime, Caller.now())
    local = [name for name in names if not is_spread(name, Caller.now())]
    runtimes = [_try_runtime(name) if name in local else _ask_runtime(name) for name in names]
    _print("Runtimes", runtimes)
    _print("The condition nfs", [_try_runtime(name, "nfs") for works, name, _ in runtimes if works and name in local])
    _print("Programs", list(_programs()))
    if added := list(_added_checks()):
        _print("Checks from other packages", added)
    python, rows = extras()
    _print(f"Extras, in {python}", rows)
    usable = [name for works, name, _ in runtimes if works and name in chosen]
    if usable:
        say(f"Ready: runs use {usable[0]}" + (f", and warm runs {usable[-1]}." if len(usable) > 1 else "."))
    elif len(chosen) < len(names):
        say(f"Not ready: DISTLAB_RUNTIME chooses {chosen[0]}, which does not work here.")
    else:
        say("Not ready: distlab needs one runtime. The lines above say how to get each.")
    raise typer.Exit(0 if usable else 3)


def _print(title: str, rows: list[Row]) -> None:
    if not rows:
        return
    say(title)
    for works, name, text in rows:
        say(f"  {'ok' if works else 'no':4}{name:12} {text}")
    say("")


def _ask_runtime(name: str) -> Row:
    """For one that can start no node without an image."""
    try:
        with contextlib.closing(make_runtime(name, Caller.now())) as runtime:
            if runtime.announcement:
                say(f"{runtime.announcement}\n")
            return True, name, runtime.abilities()
    except LabError as error:
        return False, name, str(error)


def _try_runtime(name: str, *conditions: str) -> Row:
    from distlab.cluster.pool import NoRuntime
    from distlab.lab.options import RunOptions
    from distlab.lab.runner import Runner
    from distlab.scenario.loading.loader import load_scenario

    job = {"command": ["python", "-c", "pass"], "launcher": "env", "independent": True}
    with tempfile.TemporaryDirectory(prefix="distlab-") as folder, Runner() as lab:
        os.mkdir(project := Path(folder, "project"))
        cluster = {"gpus": "none", "conditions": list(conditions)}
        scenario = load_scenario({"cluster": cluster, "jobs": {"probe": job}, "timeout": 120}, base=project)
        options = RunOptions(runtime=name, seed=0, out=Path(folder, "run"), writes_report=False)
        try:
            # A run would only put the error into words.
            with lab.idle_cluster(scenario, options):
                pass
        except LabError as error:
            cause = error.failures[name] if isinstance(error, NoRuntime) else error
            if isinstance(cause, NeedsImage):
                return True, name, f"only for scenarios with an image: {cause}"
            return False, name, str(cause)
        if conditions:
            return True, name, "two nodes mounted FUSE"
        result = lab.run(scenario, options)
    if result.verdict == "pass":
        return True, name, "two nodes started, ran Python and were watched"
    return False, name, (result.reasons or [finding.message for finding in result.findings])[0]


def _added_checks() -> Iterator[Row]:
    installed = installed_checks()
    for name, check in installed.by_name.items():
        if not type(check).__module__.startswith("distlab."):
            yield (
                True,
                name,
                f"{'on by default' if check.is_default else f'on with --check {name}'}. {check.description}",
            )
    for name, why in installed.broken.items():
        yield False, name, why


def _programs() -> Iterator[Row]:
    from distlab.cluster.conditions import FAKETIME_ADVICE, find_faketime

    if sys.platform != "linux":
        yield False, "libfaketime", "clock-skew needs it, and a Linux machine"
        return
    faketime = find_faketime()
    yield bool(faketime), "libfaketime", "for the condition clock-skew" if faketime else FAKETIME_ADVICE
    for name in ("gdb", "strace"):
        advice = "" if shutil.which(name) else f"; install it, as with `sudo apt-get install {name}`"
        yield not advice, name, f"for attaching to a rank under --no-watch{advice}"
    if shutil.which("nvidia-smi"):
        yield True, "nvidia-smi", "`gpus: auto` uses this machine's GPUs if there is one for each rank"
    else:
        yield False, "nvidia-smi", "no NVIDIA driver; code that needs CUDA runs with --gpus simulated"
