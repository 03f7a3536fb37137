"""The same things many times over, on a busy machine. `make soak COUNT=200` takes a larger count."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from distlab.protocol.events import JobEnded, Joined
from support.hangs import DEADLOCK, HANG_AFTER, SLOW_JOBS
from support.labs import kill_at

pytestmark = pytest.mark.sweep
COUNT = int(os.environ.get("SOAK_COUNT", "50"))
ROOT = Path(__file__).parents[2]
OTHER_WORKLOADS = sorted({path.parent.name for path in ROOT.glob("scenarios/*/scenario.yaml")} - {"ddp"})


def turns(share=1.0):
    return pytest.mark.parametrize("turn", range(max(1, round(COUNT * share))))


@turns()
@pytest.mark.parametrize("runtime", ["docker", "namespaces"])
def test_sigkill_at_a_seeded_moment_leaves_nothing(tmp_path, runtime, turn):
    moments = random.Random(turn)

    def wait(lab):
        while not lab.out.exists():
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 2 if runtime == "docker" else 0.3))

    kill_at(tmp_path, runtime, wait, *["--warm"] * (turn % 5 == 0))


@turns()
def test_ddp_passes(project, busy_cores, turn):
    project.run("ddp", seed=turn, warm=turn % 5 != 0).assert_clean()


@turns(0.1)
@pytest.mark.parametrize("name", OTHER_WORKLOADS)
def test_each_other_workload_passes(project, busy_cores, name, turn):
    project.run(name, seed=turn).assert_passed()


@turns()
def test_a_job_that_frees_its_group_right_after_a_collective_ends(project, turn):
    """gloo deadlocks there in some runs, unless its workers have come to rest."""
    project.run("slurm", seed=turn, timeout=120).assert_passed()


def test_each_planted_bug_is_found(busy_cores):
    planted = [f"tests/end_to_end/test_{name}.py" for name in ("files", "ports", "failures", "torch", "hangs")]
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", *planted], cwd=ROOT).returncode == 0


@turns(0.4)
def test_a_deadlock_is_named_promptly(project, turn):
    run = project.torch_job(DEADLOCK, ranks_per_node=2, hang_after=HANG_AFTER)
    assert run.only("hang", [2]).source == project.line_of("dist.recv")
    assert run.events(JobEnded)[0].time - run.events(Joined)[-1].time < HANG_AFTER + 5


@turns(0.4)
@pytest.mark.parametrize("slowness", SLOW_JOBS)
def test_a_slow_rank_is_never_a_hang(project, busy_cores, slowness, turn):
    project.torch_job(SLOW_JOBS[slowness], hang_after=HANG_AFTER).assert_clean()
