"""The real `distlab` command, in a project of its own."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
import venv
from pathlib import Path

import pexpect
import pytest
from support.jobs import PEERS, PLAIN
from support.needs import require

DISTLAB = str(Path(sys.executable).with_name("distlab"))
PATIENCE_S = 180


class Cli:
    def __init__(self, tmp_path):
        self.path = tmp_path / "my project"
        self.path.mkdir()
        self.state = tmp_path / "state"
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        self.environ |= {"DISTLAB_RUNTIME": "namespaces", "TERM": "xterm", "DISTLAB_STATE_DIR": str(self.state)}
        self.environ |= {"DISTLAB_QUEUE": str(tmp_path / "queue")}
        for name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "LINES"):
            self.environ.pop(name, None)
        self.started = []

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def job(self, body, prelude=PLAIN, **keys):
        """Writes job.py, which has the names of PEERS, and a scenario.yaml that runs it on two nodes."""
        self.write("peers.py", PEERS)
        self.write("job.py", prelude + textwrap.dedent(body).lstrip("\n"))
        scenario = {"jobs": {"train": {"launcher": "env", "command": "python job.py"}}, "timeout": PATIENCE_S, **keys}
        self.write("scenario.yaml", json.dumps(scenario))

    def __call__(self, *words, status=0, input="", **environ):
        """Runs a command with no terminal, and returns all that it printed."""
        process = self.start(*words, stdin=subprocess.PIPE, **environ)
        output = process.communicate(input, timeout=PATIENCE_S)[0]
        assert process.returncode == status, output
        return output

    def start(self, *words, stdin=subprocess.DEVNULL, **environ):
        self._require_runtime(environ)
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [DISTLAB, *map(str, words)]
        self.started.append(subprocess.Popen(command, cwd=self.path, env=self.environ | environ, text=True, **streams))
        return self.started[-1]

    def _require_runtime(self, environ):
        environ = self.environ | environ
        # A test that names its own engine means one that is not there.
        if (runtime := environ.get("DISTLAB_RUNTIME", "auto")) != "auto" and "nothing" not in environ.get(
            "DOCKER_HOST", ""
        ):
            require(runtime)

    @staticmethod
    def read_until(process, pattern):
        seen = ""
        for line in process.stdout:
            if re.search(pattern, seen := seen + line):
                return seen
        raise AssertionError(f"no {pattern!r} in:\n{seen}")

    def in_terminal(self, *words, **environ):
        self._require_runtime(environ)
        terminal = Terminal(
            DISTLAB,
            list(map(str, words)),
            cwd=self.path,
            env=self.environ | environ,
            dimensions=(30, 100),
            encoding="utf-8",
            timeout=PATIENCE_S,
        )
        self.started.append(terminal)
        return terminal

    def result(self, folder):
        return json.loads((self.path / folder / "result.json").read_text())

    def scratch_folders(self):
        return sorted(self.state.glob("distlab-*/*"))

    @staticmethod
    def wait_until(is_so):
        deadline = time.monotonic() + PATIENCE_S
        while not is_so():
            assert time.monotonic() < deadline
            time.sleep(0.05)


class Terminal(pexpect.spawn):
    def ask(self, line, answer):
        self.send(f"{line}\r")
        self.expect(answer)

    def exit_status(self):
        self.expect(pexpect.EOF)
        self.wait()
        return self.exitstatus


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    yield cli
    for process in cli.started:
        if isinstance(process, Terminal):
            process.ptyproc.delayafterterminate = 5
            process.close(force=True)
        else:
            with process:
                process.terminate()


@pytest.fixture(params=["docker", "namespaces"])
def cli_on_each_runtime(request, cli):
    cli.environ["DISTLAB_RUNTIME"] = request.param
    return cli


@pytest.fixture
def bare_python(cli, tmp_path):
    """Gives the nodes an environment with nothing in it, which is warm at once. Yields its folder of packages."""
    require("namespaces")
    venv.create(tmp_path / "bare", symlinks=True)
    cli.environ["DISTLAB_PYTHON"] = str(tmp_path / "bare/bin/python")
    yield next(tmp_path.glob("bare/lib/python*/site-packages"))
    cli("clean", "--runtime", "namespaces")
