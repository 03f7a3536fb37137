"""However a run ends, its pods end, and its objects go."""

import os
import random
import signal
import sys
import time

import pytest
from support.labs import STUBBORN, LabProcess, wait_until

pytestmark = pytest.mark.sweep

FOREVER = STUBBORN + "time.sleep(600)"


def start(space, folder, body=FOREVER, **more):
    return LabProcess(folder, space, body, "--shared", "data", **more)


@pytest.mark.parametrize("first_pod", ["scout", "node0"])
def test_after_ctrl_c_while_pods_start(space, tmp_path, monkeypatch, first_pod):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with start(space, tmp_path) as lab:
        wait_until(lambda: any(pod["spec"]["hostname"] == first_pod for pod in space.objects("pods")))
        os.killpg(lab.process.pid, signal.SIGINT)
        assert lab.process.wait() == 130, lab.output
    wait_until(lambda: not space.objects())
    assert lab.leftovers() == []


def test_a_minute_after_sigkill_at_ten_moments_no_pod_runs(space, tmp_path, monkeypatch):
    began = time.monotonic()
    with start(space, tmp_path / "timed") as lab:
        lab.wait_for_line("running")
        whole_s = time.monotonic() - began
    had_pods = 0
    for seed in range(10):
        # With an empty cache the moments fall in the survey too.
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{seed}"))
        with start(space, tmp_path / str(seed)) as lab:
            time.sleep(whole_s * (seed + random.Random(seed).random()) / 9)
            had_pods += bool(space.objects("pods"))
        # A request that was under way may yet make a pod.
        time.sleep(1)
        wait_until(lambda: not space.running_pods(), 59)
        lab.clean()
        wait_until(lambda: not space.objects())
    assert had_pods >= 5


def test_clean_removes_this_users_dead_runs_and_no_others(space, tmp_path):
    with start(space, tmp_path / "alive") as alive:
        alive.wait_for_line("running")
        (live,) = (job["metadata"]["name"] for job in space.objects("jobs"))
        with start(space, tmp_path / "theirs") as theirs:
            theirs.wait_for_line("running")
            (other,) = {job["metadata"]["name"] for job in space.objects("jobs")} - {live}
            space.kubectl("label", "job", other, "distlab/owner=another", "--overwrite")
        with start(space, tmp_path / "dead") as dead:
            dead.wait_for_line("running")
        assert dead.clean().count("removed job") == 1
        wait_until(lambda: {each["metadata"]["name"][: len(live)] for each in space.objects()} == {live, other})
        assert len(space.running_pods()) == 2 and alive.process.poll() is None


def test_the_cluster_removes_a_dead_run_by_itself_and_keeps_a_live_one(space, tmp_path):
    """The lease is made short for this."""
    shorten = "import distlab.runtimes.kubernetes.lease as l; l.LEASE_S, l.RENEW_EVERY_S = 15, 2; import sys, runpy; "
    shorten += "sys.argv[:4] = ['distlab']; runpy.run_module('distlab', run_name='__main__')"
    with start(space, tmp_path, wrapper=[sys.executable, "-c", shorten]) as lab:
        lab.wait_for_line("running")
        time.sleep(20)
        assert len(space.running_pods()) == 2 and lab.process.poll() is None, lab.output
    wait_until(lambda: not space.objects())
