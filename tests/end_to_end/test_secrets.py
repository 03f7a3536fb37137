"""A variable that is passed on is masked where it is stored, and changes nothing that the lab does."""

import dataclasses

import pytest
from distlab import ProcessEvent, load_scenario, open_run
from distlab.base.caller import Caller
from distlab.execution.secrets import Secrets
from support.jobs import Project

JOB = """
    import fcntl
    name = os.environ["PASSED"]
    print("starting", name)
    barrier()
    with open("turns.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        write("counter")
    os.makedirs("out", exist_ok=True)
    if RANK == 0:
        write("out/metrics.json", '{"loss": 1}')
        print("accuracy 0.000123")
    if LOCAL_RANK == 0:
        open("out/model.pt", "w").write("weights")
    barrier()
"""
CHECKS = {
    "rank_zero_only": ["out/*.pt"],
    "metrics": [
        {"published": {"json": "out/metrics.json", "key": "loss"}, "equals": 1},
        {"published": {"output": r"accuracy (\S+)"}, "equals": 0.000123},
    ],
}


@pytest.mark.parametrize(
    "value", ["nanogpt", "finished", "overwrite", "namespaces", "model.pt", "accuracy", "0.0001", "000123"]
)
def test_a_value_that_is_also_a_path_or_one_of_the_labs_words_changes_no_verdict(
    shared_lab, tmp_path, monkeypatch, value
):
    monkeypatch.setenv("PASSED", value)
    (tmp_path / "nanogpt").mkdir()
    project = Project(shared_lab, tmp_path / "nanogpt", "namespaces")
    run = project.job(JOB, pass_env=["PASSED"], ranks_per_node=2, checks=CHECKS)
    for result in (run.result, open_run(run.folder.path).judge()):
        assert [(each.kind, each.ranks, each.source) for each in result.findings] == [
            ("non-zero-writer", [2], project.line_of("model.pt"))
        ], repr(run)
        assert (result.check("metrics").verdict, result.runtime) == ("pass", "namespaces"), repr(run)
    assert run.folder.read_history().run.project == str(project.path)
    assert (f"starting {value}" in run.log(0)) == (value == "accuracy")


def test_triggers_and_pipes_see_what_was_really_printed(project, monkeypatch):
    monkeypatch.setenv("PASSED", "hunter2-hunter2")
    project.write("job.sbatch", '#!/bin/sh\ntest "$(srun -n1 printenv PASSED)" = "$PASSED"\n')
    run = project.run(command="job.sbatch", pass_env=["PASSED"], independent=True).assert_passed()
    assert "hunter2" not in "".join(log.read_text() for log in run.folder.logs.iterdir())


def test_a_message_that_is_cut_short_shows_no_beginning_of_a_secret(project, monkeypatch):
    monkeypatch.setenv("PASSED", "tok_" + "4f9a8b7c6d5e" * 4)
    run = project.job("barrier()\nraise ValueError('x' * 270 + os.environ['PASSED'])", pass_env=["PASSED"])
    assert "x*****" in run.only("rank-failed").message
    assert not [path for path in run.folder.path.rglob("*") if path.is_file() and b"4f9a8b" in path.read_bytes()]


def test_a_passed_loopback_address_hides_no_bug(project, monkeypatch):
    monkeypatch.setenv("PASSED", "127.0.0.1")
    body = """
        server = RANK or socket.create_server(("127.0.0.1", 7000))
        barrier()
        RANK and socket.create_connection(("node0", 7000))
        barrier()
    """
    run = project.job(body, pass_env=["PASSED"])
    assert run.only("loopback-only") and open_run(run.folder.path).judge().checks == run.result.checks


def test_a_secret_is_masked_as_a_key_of_a_checks_event():
    class Counted(ProcessEvent):
        counts: dict

    caller = dataclasses.replace(Caller.now(), variables={"PASSED": "hunter2"})
    secrets = Secrets(load_scenario(command="true", pass_env=["PASSED"]), caller)
    assert secrets.mask_event(Counted(counts={"hunter2": ("hunter2",)})).counts == {"*******": ["*******"]}
