"""Small jobs for tests to run on a real cluster."""

import itertools
import json
import re
import textwrap
from pathlib import Path

from distlab.history.folder import RunFolder
from distlab.lab.options import RunOptions
from distlab.report.verdict import verdict_text
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from support.needs import require

# Ranks that meet over plain sockets start in 30 ms, where importing torch takes seconds.
PEERS = '''
import json, os, socket, time

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LOCAL_RANK, MASTER = int(os.environ["LOCAL_RANK"]), os.environ["MASTER_ADDR"]
NODE = socket.gethostname()
_links = []


def dial(host, port, patience=20):
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_connection((host, port))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def barrier():
    """Returns when every rank has called it. The first call connects the ranks, on port 29400."""
    if not _links and RANK == 0:
        with socket.create_server(("", 29400)) as server:
            _links.extend(server.accept()[0] for _ in range(WORLD - 1))
    elif not _links:
        _links.append(dial(MASTER, 29400))
    for link in _links if RANK else []:
        link.sendall(b".")
    for link in _links:
        if not link.recv(1):
            raise ConnectionResetError("Connection closed by peer")
    for link in [] if RANK else _links:
        link.sendall(b".")


def write(path, text="data", mode="w"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, mode) as file:
        file.write(text)


def tell(**facts):
    print("FACTS", json.dumps(facts))
'''
PLAIN = "import json, os, socket, subprocess, sys, time; from peers import *\n"
TORCH = PLAIN.rstrip() + "; import torch, torch.distributed as dist\n"
WAITS_FOR_GO = """
    barrier()
    print("waiting")
    while RANK == 0 and not os.path.exists("go"):
        time.sleep(0.05)
    barrier()
"""


class Run:
    """A finished run, with what tests ask about it."""

    def __init__(self, result):
        self.result = result
        self.verdict = result.verdict
        self.folder = RunFolder(Path(result.folder))
        self.kinds = sorted({finding.kind for finding in result.findings})

    def __repr__(self):
        logs = "".join(f"\n--- {log.name}\n{log.read_text(errors='replace')[-1500:]}" for log in self._logs()[:8])
        return verdict_text(self.result) + logs

    def _logs(self):
        return sorted(self.folder.logs.glob("*.log"))

    def events(self, kind):
        return self.folder.read_history().of(kind)

    def log(self, rank, job="*"):
        (path,) = self.folder.logs.glob(f"{job}.rank{rank}.log")
        return path.read_text(errors="replace")

    def facts(self, rank, job="*"):
        """What a rank passed to `tell`."""
        lines = [line[6:] for line in self.log(rank, job).splitlines() if line.startswith("FACTS ")]
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def assert_clean(self):
        assert (self.verdict, self.result.findings, self.result.notes) == ("pass", [], []), repr(self)
        return self

    def assert_passed(self):
        assert (self.verdict, self.result.findings) == ("pass", []), repr(self)
        return self

    def only(self, kind, ranks=None):
        """The run's first finding, given that it failed with findings of this kind alone."""
        assert (self.verdict, self.kinds) == ("fail", [kind]), repr(self)
        assert ranks is None or self.result.findings[0].ranks == ranks, repr(self)
        return self.result.findings[0]

    def unknown(self):
        """Why the run is unknown, given that it is."""
        assert (self.verdict, self.result.findings) == ("unknown", []), repr(self)
        return " ".join(self.result.reasons)


def _needs_of(scenario):
    """What a scenario says that it needs, in its launchers, conditions, sources and imports ahead."""
    words = set(re.findall(r"[\w-]+", dump_scenario(scenario, brief=True).replace(scenario.project, "")))
    needs = {"clock-skew": "libfaketime", "aim": "aim", "hivemind": "hivemind"}
    return [need for word, need in needs.items() if word in words and not scenario.cluster.image]


class Project:
    def __init__(self, lab, tmp_path, runtime, **defaults):
        self.lab = lab
        self.defaults = defaults
        self.after_jobs = None
        """Is called while the cluster is still up."""
        self.runtime = runtime
        self.path = tmp_path / "project"
        self.path.mkdir()
        self._outs = (tmp_path / f"run{number}" for number in itertools.count())

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def line_of(self, text, name="job.py"):
        """The place of the first line that holds some text, as a finding gives it."""
        lines = (self.path / name).read_text().splitlines()
        return f"{name}:{next(number for number, line in enumerate(lines, 1) if text in line)}"

    def run(self, source=None, *, seed=1, watched=True, **options):
        """Runs a scenario (a dict, a path or a bundled name), or with none, `command=` in this project."""
        scenario = load_scenario(source, Overrides.from_options(**self.defaults | options), base=self.path)
        require(self.runtime, *_needs_of(scenario))
        settings = RunOptions(
            runtime=self.runtime, seed=seed, out=next(self._outs), watched=watched, after_jobs=self.after_jobs
        )
        return Run(self.lab.run(scenario, settings))

    def job(self, body, prelude=PLAIN, **options):
        """Runs a script that has the names of PEERS, by default on two nodes of one rank under `env`."""
        self.write("peers.py", PEERS)
        self.write("job.py", prelude + textwrap.dedent(body).lstrip("\n"))
        return self.run(**{"command": "python job.py", "launcher": "env", "timeout": 120, **options})

    def torch_job(self, body, **options):
        """The same with `torch` and `dist` imported, and started warm unless told otherwise."""
        return self.job(body, TORCH, **{"warm": True, **self.defaults, **options})
