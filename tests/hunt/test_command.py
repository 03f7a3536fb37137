"""Hunts on real clusters, of jobs that meet over plain sockets."""

import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from distlab.hunt import trial_runner
from distlab.hunt.hunting import HuntOptions, hunt
from distlab.lab.options import RunOptions
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.trials.space import Space
from distlab.trials.trial import ONE_RANK, Trial
from support.jobs import PEERS, PLAIN

pytestmark = pytest.mark.needs("namespaces")

FLAGS = ["--launcher", "env", "--cold", "--runtime", "namespaces"]
LOCAL_RANK_WRITES = "barrier()\nif LOCAL_RANK == 0: write('out/model.pt')\n"


def plant(project, body):
    project.write("peers.py", PEERS)
    project.write("job.py", PLAIN + textwrap.dedent(body).lstrip("\n"))


def hunted(project, body, budget_s=600, first=True, **options):
    plant(project, body)
    overrides = Overrides.from_options(command="python job.py", launcher="env", **options)
    settings = HuntOptions(budget_s, project.path.parent / "hunt", "namespaces", 1, False, first, starts_warm=False)
    return hunt(project.lab, load_scenario(None, overrides, base=project.path), settings)[0]


def start(project, *arguments):
    command = [sys.executable, "-m", "distlab", *arguments]
    return subprocess.Popen(command, cwd=project.path, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def distlab(project, *arguments):
    process = start(project, *arguments)
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def test_the_command_hands_over_a_scenario_that_fails_wherever_the_project_goes(project):
    plant(project, LOCAL_RANK_WRITES)
    shape = ["--nodes", "3", "--ranks-per-node", "2", "--condition", "no-dns", "--rank-zero-only", "out"]
    status, output = distlab(project, "hunt", *FLAGS, *shape, "--first", "--out", "found", "--", "python", "job.py")
    assert status == 1, output
    for expected in (
        "start   1 node of 1 rank: pass",
        "confirm 2 nodes of 1 rank, cold",
        "not covered",
        "out/model.pt at peers.py",
        "with open(path, mode) as file:",
        "distlab explain non-zero-writer",
    ):
        assert expected in output
    assert "distlab run found/repro/non-zero-writer.scenario.yaml" in output
    (failure,) = json.loads((project.path / "found/hunt.json").read_text())["failures"]
    assert (failure["ranks_per_node"], failure["shown"], failure["distributed"]) == ([1, 1], 4, True)
    assert (project.path / "found" / failure["run"] / "report.html").exists()

    project.path = project.path.rename(project.path.with_name("moved"))
    assert load_scenario(project.path / "found" / failure["scenario"]).cluster.conditions == []
    status, output = distlab(project, "run", f"found/{failure['scenario']}", "--runtime", "namespaces")
    assert (status, "non-zero-writer" in output) == (1, True), output


def test_a_probed_port_leads_to_the_thief(project):
    outcome = hunted(
        project,
        """
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        socket.create_server(("", port)).close()
        barrier()
        """,
    )
    assert [(each.cause.kind, str(each.trial)) for each in outcome.failures] == [
        ("port-race", "1 node of 1 rank, with port-thief")
    ]


def test_a_missing_barrier_gets_a_slow_disk(project):
    body = """
        barrier()
        if RANK == 0:
            time.sleep(0.1)
            write("out/state")
        try:
            open("out/state").close()
        finally:
            barrier()
        """
    (failure,) = hunted(project, body, shared=["out"]).failures
    assert (failure.cause.kind, failure.is_settled) == ("read-race", True)
    assert [each.name for each in failure.trial.ingredients] == ["slow-disk"]


def test_a_correct_job_passes_even_if_it_refuses_some_shapes(project):
    body = """
        if WORLD == 1:
            print("usage: one more, please")
            sys.exit(0)
        if os.environ["LOCAL_WORLD_SIZE"] == str(WORLD):
            barrier()
            print("each on its own node, please")
            sys.exit(0)
        if 32 % WORLD:
            raise ValueError("the batch must be divisible by the number of ranks")
        if RANK == 0:
            write("model.pt")
        barrier()
        """
    outcome = hunted(project, body, rank_zero_only=["model.pt"])
    assert (outcome.verdict, outcome.failures) == ("pass", [])
    assert "2 nodes of 2 ranks" in map(str, outcome.covered)
    assert "does not take this number of ranks" in dict(outcome.not_covered)["3 nodes of 1 rank"]
    assert "'usage: one more, please' and exited with 0" in dict(outcome.not_covered)["1 node of 1 rank"]
    assert "'each on its own node, please' and exited with 0" in dict(outcome.not_covered)["1 node of 2 ranks"]
    assert not list((project.path.parent / "hunt/repro").iterdir())


def test_a_failure_on_a_shape_that_has_worked_is_no_refusal_of_it(project):
    body = """
        import array
        barrier()
        write("counts", "x" * 4, "a")
        barrier()
        if WORLD == 2 and os.path.getsize("counts") == 8 and os.environ["LOCAL_WORLD_SIZE"] == "1":
            array.array("i").frombytes(b"torn!")
        barrier()
        """
    (failure,) = hunted(project, body, nodes=2, ranks_per_node=2).failures
    assert (failure.cause.kind, str(failure.trial)) == ("rank-failed", "2 nodes of 1 rank, with shared-disk")


def test_one_rank_that_leaves_at_once_sets_no_limit_for_the_shape_given(project, monkeypatch):
    monkeypatch.setattr(trial_runner, "_PATIENCE_S", 0)
    monkeypatch.setattr(trial_runner, "_PATIENCE_FACTOR", 1)
    plant(project, "if WORLD == 1: print('one more, please'); sys.exit(0)\nbarrier(); time.sleep(1); barrier()")
    overrides = Overrides.from_options(command="python job.py", launcher="env")
    space, options = Space(load_scenario(None, overrides, base=project.path)), RunOptions(runtime="namespaces")
    runner = trial_runner.LabRunner(
        project.lab, space, options, project.path.parent / "runs", 600, False, trial_runner.Listener()
    )
    runner.run(Trial(ONE_RANK), "start")
    assert runner.run(space.given, "start").verdict == "pass"


def test_a_job_that_outlasts_the_budget_is_unknown_and_not_a_timeout(project):
    outcome = hunted(project, "barrier(); time.sleep(1000)", budget_s=1)
    assert (outcome.verdict, outcome.failures) == ("unknown", [])
    assert "--until" in outcome.reason


def test_a_plain_bug_is_called_so_and_its_text_stays_text(project):
    (failure,) = hunted(project, r"raise RuntimeError('\x1b[2J\x1b]0;x\x07 \u00e9\u00a0\rjobs: 1')").failures
    assert failure.is_plain
    assert "\x1b" not in failure.file.read_text()
    assert load_scenario(failure.file).cluster.nodes == 1


def test_ctrl_c_says_what_was_covered(project):
    plant(project, "barrier(); time.sleep(1000 * (WORLD - 1))")
    process = start(project, "hunt", *FLAGS, "--out", "found", "--", "python", "job.py")
    assert any("1 node of 1 rank: pass" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert (process.returncode, "the hunt was interrupted" in output) == (130, True), output
    assert json.loads(Path(project.path, "found/hunt.json").read_text())["interrupted"]


@pytest.mark.parametrize(("flags", "complaint"), [(["--budget", "soon"], "--budget"), (["--out", "."], "not empty")])
def test_bad_usage_is_refused(project, flags, complaint):
    plant(project, "")
    status, output = distlab(project, "hunt", *flags, "--", "python", "job.py")
    assert (status, complaint in output) == (2, True), output
