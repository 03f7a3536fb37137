"""However a run ends, nothing of it is left and the caller's files are as they were."""

import json
import os
import signal

import pytest
from support.labs import STUBBORN, LabProcess, kill_at, wait_until

pytestmark = pytest.mark.needs()


def assert_nothing_left(lab):
    assert lab.leftovers() == []
    assert sorted(path.name for path in lab.project.iterdir()) == ["job.py", "peers.py"]
    assert "running" in (lab.project / "job.py").read_text()


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(RANK)", 1)])
def test_after_a_pass_or_a_fail(tmp_path, each_runtime, ending, status):
    with LabProcess(tmp_path, each_runtime, STUBBORN + ending, "--shared", "data") as lab:
        assert lab.process.wait() == status, lab.output
    assert_nothing_left(lab)


@pytest.mark.parametrize("presses", [1, 5])
def test_after_ctrl_c(tmp_path, each_runtime, presses):
    with LabProcess(tmp_path, each_runtime, STUBBORN + "time.sleep(600)", "--shared", "data") as lab:
        lab.wait_for_line("running")
        assert sum("sleep 600" in each for each in lab.processes().values()) == 2
        for _ in range(presses):
            os.killpg(lab.process.pid, signal.SIGINT)
            lab.processes()
        assert lab.process.wait() in (130, -signal.SIGINT)[:presses], lab.output
    assert_nothing_left(lab)
    assert json.loads((lab.out / "result.json").read_text())["verdict"] == "unknown"


def test_after_sigkill_and_a_run_beside_it_is_unharmed(tmp_path, each_runtime):
    body = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit())\n"
    body += "barrier()\nprint('running')\ntime.sleep(600)"
    with LabProcess(tmp_path / "beside", each_runtime, body) as beside:
        for rank in range(2):
            beside.wait_for_line("running", rank)
        kill_at(tmp_path / "killed", each_runtime, lambda lab: lab.wait_for_line("running"))
        beside.clean()
        for pid, command in beside.processes().items():
            if command.startswith("python job.py"):
                os.kill(pid, signal.SIGUSR1)
        assert beside.process.wait() == 0, beside.output


def test_the_next_run_removes_what_a_killed_one_left(tmp_path, each_runtime):
    with LabProcess(tmp_path / "killed", each_runtime, STUBBORN + "time.sleep(600)") as killed:
        killed.wait_for_line("running")
    wait_until(lambda: not killed.processes(), killed.ending_s)
    with LabProcess(tmp_path / "next", each_runtime, "barrier()", state=killed.state) as following:
        assert following.process.wait() == 0, following.output
    assert killed.leftovers() == []
