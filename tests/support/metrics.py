"""A finished run for the metric readers and the check, whose nodes all use one real folder."""

import json
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

from distlab.checks.metrics.check import MetricsCheck
from distlab.history.records import from_record, to_record
from distlab.history.runs import Run, Runs
from distlab.protocol import events
from distlab.readers import in_node
from distlab.readers.gather import gather_readings
from support.histories import HistoryBuilder, with_checks
from support.needs import require

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def run_offline(script, folder):
    """Runs Python in a network namespace of its own, so that a library can reach nothing."""
    require("unshare")
    env = {
        "HOME": str(folder),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "PATH": "/usr/bin:/bin",
    }
    done = subprocess.run([*NO_NETWORK, sys.executable, "-c", script], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def check_metrics(scenario, history, variants=None):
    return MetricsCheck().judge(scenario.checks["metrics"], Runs(Run(scenario, history), variants))


class MetricRun(HistoryBuilder):
    """The caller's files are in `base/project`, and each node's copy is in `base/NODE`."""

    def __init__(self, base=None, *, own_process=False, **shape):
        self.base = base or Path("/nowhere")
        self.project = self.base / "project"
        self.logs = {}
        self.asked = []
        self.own_process = own_process
        started_at = datetime.now(timezone.utc).isoformat()
        super().__init__(**{"project": str(self.project), "started_at": started_at, **shape})

    def disk(self, node="node0"):
        (self.base / node).mkdir(parents=True, exist_ok=True)
        return self.base / node

    def keep(self, path, node="node0"):
        size = (self.disk(node) / path).stat().st_size
        self.add(events.FileKept(disk=node, path=str(self.project / path), size=size))

    def save(self, path, content, rank=0, how="overwrite"):
        node = self.actor(rank).node
        _write(self.disk(node) / path, content)
        self.write(rank, path, how).existed = (self.project / path).exists()
        self.keep(path, node)

    def save_old(self, path, content):
        _write(self.project / path, content)
        _write(self.disk() / path, content)

    def say(self, text, rank=0):
        self.logs.setdefault(rank, []).extend(f"{line}\n" for line in text.split("\n"))

    def record(self, name, by_rank, weights=None, step=None):
        for rank, value in by_rank.items() if isinstance(by_rank, dict) else enumerate(by_rank):
            weight = weights[rank] if weights else None
            self.by(rank, events.Recorded, name=name, value=value, weight=weight, step=step)

    def ask_node(self, node, module, request):
        self.asked.append(node)
        text = json.dumps(request).replace(str(self.project), str(self.disk(node)))
        if self.own_process:
            require("unshare")
            command = [*NO_NETWORK, sys.executable, "-m", module]
            reply = subprocess.run(command, input=text, cwd=self.disk(node), stdout=subprocess.PIPE, text=True).stdout
        else:
            reply = json.dumps(in_node.answer(json.loads(text)))
        return json.loads(reply.replace(str(self.disk(node)), str(self.project)))

    def with_checks(self, *checks):
        return with_checks(self.scenario, metrics=list(checks))

    def gather(self, scenario):
        reads = MetricsCheck().observe(scenario.checks["metrics"])
        return gather_readings(scenario, reads, self.history, lambda a: self.logs.get(a.rank, []), self.ask_node)

    def read(self, *sources):
        return self.gather(self.with_checks(*({"published": source, "equals": 0} for source in sources)))

    def judge(self, published, equals, **options):
        """Readings go through their stored form, as they do for `distlab check`."""
        scenario = self.with_checks({"published": published, "equals": equals, **options})
        for reading in self.gather(scenario):
            self.history.add(from_record(json.loads(json.dumps(to_record(reading)))))
        return check_metrics(scenario, self.history)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def points(reading):
    assert reading.status == "ok", reading.detail
    return [(sample.get("step"), sample["value"]) for sample in reading.samples]


def passes(outcome):
    return bool(outcome.summary) and not (outcome.findings or outcome.absences or outcome.unknown)
