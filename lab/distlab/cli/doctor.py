"""`distlab doctor`."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import typer

from distlab.base.errors import LabError
from distlab.cli.options import RuntimeOption
from distlab.cli.publishing import say
from distlab.runtimes.registry import candidates

# Whether it is there, its name, and what to know about it.
Row = tuple[bool, str, str]


def doctor_command(runtime: RuntimeOption = None) -> None:
    """Say what works on this machine, and how to get the rest.

    Each runtime is tried with a small cluster. The exit status is 3 if none works.
    """
    from distlab.cli.extras import extras

    names = candidates(runtime or "auto")
    chosen = candidates(runtime)
    runtimes = [_try_runtime(name) for name in names]
    _print("Runtimes", runtimes)
    _print("Programs", list(_programs()))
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
    say(title)
    for works, name, text in rows:
        say(f"  {'ok' if works else 'no':4}{name:13}{text}")
    say("")


def _try_runtime(name: str) -> Row:
    from distlab.lab.runner import Lab, RunOptions
    from distlab.scenario.loading.loader import load_scenario

    job = {"command": ["python", "-c", "pass"], "launcher": "env", "independent": True}
    with tempfile.TemporaryDirectory(prefix="distlab-") as folder, Lab() as lab:
        try:
            lab.pool.runtime(name)
        except LabError as error:
            return False, name, str(error)
        os.mkdir(project := Path(folder, "project"))
        scenario = load_scenario({"cluster": {"gpus": "none"}, "jobs": {"probe": job}, "timeout": 120}, base=project)
        result = lab.run(scenario, RunOptions(name, 0, Path(folder, "run"), writes_report=False))
    if result.verdict == "pass":
        return True, name, "two nodes started, ran Python and were watched"
    reason = (result.reasons or [finding.message for finding in result.findings])[0]
    reason = reason.partition(f"{name}: ")[2].removesuffix(". See `distlab doctor`") or reason
    if "`image`" in reason:
        return True, name, f"only for scenarios with an image: {reason}"
    return False, name, reason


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
