"""Commands that follow one another in one project, as they do while someone edits it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands import JOBS, torchrun
from benchmarks.sample import Sample

_DISTLAB = Path(sys.executable).with_name("distlab")
_SHAPE = ("--runtime=namespaces", "--nodes=2", "--ranks-per-node=2")
_KEEP = ("--warm", "--keep-warm=5m")


class _Workplace:
    """A project in which the lab has never run, and has nothing kept or learned."""

    def __init__(self, folder):
        self.project = shutil.copytree(JOBS, folder / "project")
        variables = os.environ | {"DISTLAB_STATE_DIR": str(folder / "state"), "XDG_CACHE_HOME": str(folder / "cache")}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.setting = {"cwd": self.project, "env": variables, **streams}

    def seconds(self, *words):
        began = time.monotonic()
        done = subprocess.run([_DISTLAB, *words], **self.setting)
        seconds = time.monotonic() - began
        assert done.returncode == 0 and "not checked  " not in done.stdout, done.stdout[-3000:]
        return seconds


@contextlib.contextmanager
def _workplace():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        place = _Workplace(Path(folder))
        try:
            yield place
        finally:
            place.seconds("clean", "--runtime=namespaces")


def _second_run(job):
    with _workplace() as place:
        return [place.seconds("run", *_SHAPE, *_KEEP, "--", "python", job) for _ in range(2)][1]


def _from_save_to_verdict(job):
    command = [_DISTLAB, "watch", "run", *_SHAPE, "--", "python", job]
    with _workplace() as place, subprocess.Popen(command, **place.setting) as watch:
        try:
            next(line for line in watch.stdout if line.startswith("watching"))
            began = time.monotonic()
            with (place.project / job).open("a") as file:
                file.write("print('edited')\n")
            seen = ""
            while not (line := watch.stdout.readline()).startswith(("PASS", "FAIL", "UNKNOWN")) and line:
                seen += line
            assert line.startswith("PASS") and "edited" in seen, seen + line
            return time.monotonic() - began
        finally:
            watch.terminate()


def kept():
    plain = torchrun(4).seconds
    yield Sample("a second run, kept warm / torchrun 4", _second_run("tiny_ddp.py"), "s", plain, 0.10)
    yield Sample("from a save to the verdict / torchrun 4", _from_save_to_verdict("tiny_ddp.py"), "s", plain, 0.08)
    for name, job in (("Trainer", "trainer.py"), ("Lightning", "lightning_job.py")):
        plain = torchrun(4, job).seconds
        yield Sample(f"a second run of a {name} job, kept warm / torchrun 4", _second_run(job), "s", plain, 0.15)


def audit():
    plain, job = torchrun(4, "audited.py").seconds, ("--", "python", "audited.py")
    with _workplace() as place:
        yield Sample("an audit from nothing / torchrun 4", place.seconds("audit", *_SHAPE, *job), "s", plain, 1.5)
    with _workplace() as place:
        seconds = [place.seconds("audit", *_SHAPE, *_KEEP, *job) for _ in range(2)][1]
        yield Sample("a second audit, kept warm / torchrun 4", seconds, "s", plain, 1.0)
