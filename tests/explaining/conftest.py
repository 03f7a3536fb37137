"""Turns the example in a kind's text into a project that can be run."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from distlab.history.result import Result
from distlab.report.explaining.catalogue import own_text

FRAMES = Path(__file__).parent / "frames"


def frame(name):
    return (FRAMES / f"{name}.txt").read_text()


def script(snippet):
    """Gives a snippet the group, unless it makes that itself, and a model, if it trains or saves one."""
    group = "" if "init_process_group" in snippet else 'dist.init_process_group("gloo")\n'
    training = frame("training") if re.search(r"\bmodel\b|\btrain", snippet) else ""
    return f"{frame('imports')}{group}{training}{snippet}dist.destroy_process_group()\n"


class Example:
    def __init__(self, kind):
        text = own_text(kind)
        (self._diff,) = re.findall(r"```diff\n(.*?)```", text, re.DOTALL)
        (command,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        self.command = shlex.split(command)
        (accept,) = re.findall(r"`(--accept [^`]*)`", text)
        self.accept = shlex.split(accept)

    def files(self, form):
        other = {"broken": "+", "fixed": "-"}[form]
        snippet = "".join(line[1:] for line in self._diff.splitlines(keepends=True) if line[0] != other)
        if "launch.sh" in self.command:
            return {
                "launch.sh": f"set -e\n{snippet}wait\n",
                "train.py": 'import os\nos.environ["DATA_DIR"]\n' + script(""),
            }
        if "job.yaml" in self.command:
            pod = textwrap.indent(snippet, " " * 10)
            return {"job.yaml": frame("manifest").replace("POD\n", pod), "train.py": script(frame("large_batches"))}
        return {"train.py": script(snippet)}


class ExampleRunner:
    """Runs commands as they are shown, but from interpreters that are kept warm."""

    def __init__(self, folder):
        self._folder, self._count = folder, 0
        self._project = folder / "project"
        self._project.mkdir()
        self._environ = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        self._environ |= {"DISTLAB_RUNTIME": "namespaces", "DISTLAB_STATE_DIR": str(folder / "state")}

    def distlab(self, *words):
        command = [sys.executable, "-m", "distlab", *words]
        return subprocess.run(command, cwd=self._project, env=self._environ, capture_output=True, text=True)

    def run(self, example, form, options=()):
        """The result, and what to show if it is not the right one."""
        for file in self._project.glob("*.*"):
            if file.is_file():
                file.unlink()
        for name, text in example.files(form).items():
            (self._project / name).write_text(text)
        self._count += 1
        out = self._folder / f"run{self._count}"
        _, verb, *shown = example.command
        # A warm start would otherwise take `env` in the place of the default launcher.
        launcher = ["--launcher", "torchrun"] if "--" in shown and "--launcher" not in shown else []
        done = self.distlab(verb, "--keep-warm", "2m", "--out", str(out), *launcher, *options, *shown)
        assert (out / "result.json").exists(), done.stdout + done.stderr
        return Result.model_validate_json((out / "result.json").read_text()), done.stdout + done.stderr


@pytest.fixture
def example(kind):
    return Example(kind)


@pytest.fixture(scope="session")
def example_runner(tmp_path_factory):
    runner = ExampleRunner(tmp_path_factory.mktemp("examples"))
    yield runner
    runner.distlab("clean", "--runtime", "namespaces")
