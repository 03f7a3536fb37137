"""When the lab itself is hurt the verdict is unknown, with the cause, and the record so far can be read."""

import json
import os
import signal
import subprocess
import sys

import docker
import pytest
from distlab.execution import recorder
from distlab.protocol.events import Spawned
from support.labs import LabProcess

pytestmark = pytest.mark.needs()

WAITING = "write('out/model.pt')\nbarrier()\nprint('running')\ntime.sleep(600)"


def assert_unknown(lab, cause):
    assert lab.process.wait() == 3 and cause in " ".join(lab.output.split()), lab.output
    assert json.loads((lab.out / "result.json").read_text())["verdict"] == "unknown"
    assert '"out/model.pt' not in lab.output and "out/model.pt" in (lab.out / "history.jsonl").read_text()
    assert subprocess.run([sys.executable, "-m", "distlab", "check", lab.out], capture_output=True).returncode == 3


def test_an_agent_dies(tmp_path, each_runtime):
    with LabProcess(tmp_path, each_runtime, WAITING) as lab:
        lab.wait_for_line("running")
        rank = next(pid for pid, command in lab.processes().items() if command.startswith("python job.py"))
        with open(f"/proc/{rank}/stat") as status:
            agent = int(status.read().rpartition(")")[2].split()[1])
        assert agent in lab.processes()
        os.kill(agent, signal.SIGKILL)
        assert_unknown(lab, "died" if isinstance(each_runtime, str) else "ended with status 137")
    assert lab.leftovers() == []


def test_the_engine_takes_a_node_away(tmp_path):
    with LabProcess(tmp_path, "docker", WAITING) as lab:
        lab.wait_for_line("running")
        docker.from_env().api.remove_container(lab.in_engine(running_only=True)[0]["Id"], force=True)
        assert_unknown(lab, "runtime went away")
    assert lab.leftovers() == []


@pytest.mark.parametrize("filling", ["print('x' * 3_000_000)", "write('big', 'x' * 3_000_000)"])
def test_the_run_folders_disk_fills(tmp_path, quick_runtime, filling):
    (tmp_path / "run").mkdir()
    on_a_small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m small "$0" && exec "$@"']
    with LabProcess(
        tmp_path, quick_runtime, f"barrier()\n{filling}", wrapper=[*on_a_small_disk, tmp_path / "run"]
    ) as lab:
        assert lab.process.wait() == 3 and "No space left" in " ".join(lab.output.split()), lab.output
        assert "Traceback" not in lab.output
    assert lab.leftovers() == []


def test_a_job_is_not_blamed_when_the_machines_disk_fills_under_it(tmp_path):
    (tmp_path / "state").mkdir()
    on_a_small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=2m small "$0" && exec "$@"']
    body = "barrier()\nwrite('big', 'x' * 3_000_000)"
    with LabProcess(tmp_path, "namespaces", body, wrapper=[*on_a_small_disk, tmp_path / "state"]) as lab:
        assert lab.process.wait() == 3 and "DISTLAB_STATE_DIR" in lab.output, lab.output


def test_events_past_the_limit_are_not_passed_over(project, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_EVENTS", 100)
    monkeypatch.setattr(recorder, "EVENTS_OF_ANY_KIND", 50)
    body = "for number in range(200): write(f'out/{RANK}.{number}')\nwrite('model.pt')\nbarrier()"
    run = project.job(body, rank_zero_only=["model.pt"])
    assert "limit of 100 events" in run.unknown() and len(run.events(Spawned)) == 2
    verdicts = {check.name: check.verdict for check in run.result.checks}
    assert verdicts == {"run": "pass", "files": "unknown", "ports": "pass", "rank_zero_only": "unknown"}


def test_output_past_the_limit_is_not_passed_over(project, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OUTPUT_BYTES", 1000)
    assert "printed more than" in project.job("print('x' * 2000)\nbarrier()").unknown()


DAMAGE = {
    "half is gone": lambda text: text[: len(text) // 2],
    "the last line is gone": lambda text: text[: text.rindex("{")],
    "a line is garbled": lambda text: text.replace('"exited"', "ex", 1),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_history_never_passes(project, damage):
    folder = project.job("barrier()").assert_clean().folder
    folder.history_file.write_text(damage(folder.history_file.read_text()))
    assert subprocess.run([sys.executable, "-m", "distlab", "check", folder.path], capture_output=True).returncode == 3
