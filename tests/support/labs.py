"""The `distlab` command as a process of its own, and all that it has made on the machine."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import docker
from support.jobs import PEERS, PLAIN
from support.needs import require


def wait_until(holds, patience=60):
    deadline = time.monotonic() + patience
    while not (answer := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return answer


class LabProcess:
    """It has a state folder and a variable of its own, by which its things are told from other runs'."""

    def __init__(self, folder, runtime, body, *options, state=None, wrapper=()):
        """`runtime` is a runtime's name, or the `Space` on Kubernetes to run in."""
        self._space = None if isinstance(runtime, str) else runtime
        require(runtime := "kubernetes" if self._space else runtime)
        self.project, self.out = folder / "project", folder / "run"
        self._runtime = runtime
        self.state = state or folder / "state"
        self.project.mkdir(parents=True)
        (self.project / "peers.py").write_text(PEERS)
        (self.project / "job.py").write_text(PLAIN + body)
        # Agents inherit this variable, since Python may need it, and no other.
        self._mark = f"{folder}/mark"
        self.env = {**os.environ, "DISTLAB_STATE_DIR": str(self.state), "DISTLAB_QUEUE": str(folder / "queue")}
        self.env["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), self._mark]))
        self.ending_s = 60 if self._space else 10
        """How long its nodes may outlive it."""
        if self._space:
            options = ("--image", self._space.image(), *options)
            self.env["DISTLAB_POD_TEMPLATE"] = self._space.template_with(folder, LD_LIBRARY_PATH=self._mark)
        command = [
            "run",
            "--runtime",
            runtime,
            "--launcher",
            "env",
            "--out",
            self.out,
            *options,
            "--",
            "python",
            "job.py",
        ]
        self._output = folder / "output.txt"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "distlab", *command],
                cwd=self.project,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def wait_for_line(self, text, rank=0):
        log = self.out / "logs" / f"main.rank{rank}.log"
        wait_until(lambda: self.process.poll() is not None or (log.exists() and text in log.read_text()), 120)
        assert self.process.poll() is None, self.output

    def processes(self):
        """The live ones by id, with their command lines."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        return found

    def in_engine(self, running_only=False):
        def own(found):
            return [each for each in found or [] if each["Labels"]["distlab.scratch"].startswith(f"{self.state}/")]

        if self._space:
            return self._space.objects_of(self.state, running_only)
        if self._runtime != "docker":
            return []
        with contextlib.closing(docker.from_env()) as client:
            api, filters = client.api, {"label": "distlab.scratch"}
            containers = own(api.containers(all=not running_only, filters=filters))
            if running_only:
                return containers
            return containers + own(api.networks(filters=filters)) + own(api.volumes(filters=filters)["Volumes"])

    def leftovers(self):
        if self._space:
            # The cluster removes what a Job owned a moment after the Job.
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not self.in_engine(), 10)
        mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if str(self.state) in line]
        return [*self.processes().values(), *self.in_engine(), *mounts, *self.state.glob("*/*")]

    def clean(self):
        """Returns what the command printed."""
        argv = [sys.executable, "-m", "distlab", "clean", *["--runtime=kubernetes"] * bool(self._space)]
        return subprocess.check_output(argv, cwd=self.project, env=self.env, text=True)


STUBBORN = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
write(f"data/{RANK}")
write("job.py")
barrier()
print("running")
"""
"""A job that overwrites its project, and leaves a process behind."""


def kill_at(folder, runtime, wait, *options):
    """Kills a lab with SIGKILL once `wait(lab)` returns, and checks what becomes of its things."""
    with LabProcess(folder, runtime, STUBBORN + "time.sleep(600)", "--shared", "data", *options) as lab:
        wait(lab)
        lab.process.kill()
        lab.process.wait()
    wait_until(lambda: not lab.processes() and not lab.in_engine(running_only=True), lab.ending_s)
    # The engine finishes the requests that the lab had made, so what they create can appear late.
    wait_until(lambda: lab.clean() or not lab.leftovers(), 30)
