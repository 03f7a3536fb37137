"""The process that `--keep-warm` leaves, over many commands."""

import os
import shutil
import subprocess
import sys

import pytest
from benchmarks.commands import JOBS
from support.kept import footprint, pid_in
from support.labs import wait_until
from support.needs import require

pytestmark = pytest.mark.sweep


def test_it_has_not_grown_after_200_runs(tmp_path):
    require("namespaces", "torch")
    project = shutil.copytree(JOBS, tmp_path / "project")
    variables = os.environ | {"DISTLAB_STATE_DIR": str(tmp_path / "state"), "DISTLAB_RUNTIME": "namespaces"}

    def distlab(*words):
        command = [sys.executable, "-m", "distlab", *words]
        done = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done
        return done.stdout

    def run():
        return pid_in(distlab("run", "--keep-warm=5m", "--ranks-per-node=2", "--", "python", "tiny_ddp.py"))

    try:
        (pid,) = {run() for _ in range(5)}
        before = footprint(pid)
        assert {run() for _ in range(200)} == {pid}
        wait_until(lambda: footprint(pid).processes <= before.processes, 10)
        after = footprint(pid)
        print(before, after, sep="\n")
        assert after.descriptors <= before.descriptors and after.mounts <= before.mounts
        assert after.megabytes < before.megabytes + 1
        assert len(list(tmp_path.glob("state/*/*"))) == 1
    finally:
        distlab("clean", "--runtime=namespaces")
