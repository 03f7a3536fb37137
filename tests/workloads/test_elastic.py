import pytest
from support.workloads import copy_scenario, plant

KILL_RANK = {"kill": {"rank": 3}, "when": {"output": "step 7 "}}


@pytest.fixture
def job(project):
    return copy_scenario(project, "elastic")


@pytest.mark.sweep
def test_a_checkpoint_without_the_optimizer_ends_at_another_loss(job):
    plant(job, "train.py", '    optimizer.load_state_dict(state["optimizer"])\n', "")
    failed = job.run(job.path)
    assert "final_loss" in failed.only("metric-mismatch", [0]).message
    assert [note.kind for note in failed.result.notes][:2] == ["restart", "restart"]
    assert "step 39 on 2 ranks" in failed.log(0)


def test_without_restarts_the_job_does_not_survive_the_fault(job):
    failed = job.run(job.path, set={"jobs.train.options": {}, "faults": [KILL_RANK]})
    assert "kill" in failed.only("rank-failed", [3]).message


def test_a_checkpoint_on_rank_zeros_own_disk_is_missing_on_the_other_node(job):
    plant(job, "scenario.yaml", "  shared: [checkpoints]\n", "")
    plant(job, "train.py", "if not CHECKPOINT.exists():", 'if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":')
    failed = job.run(job.path, set={"jobs.train.options": {"max-restarts": 1}, "faults": [KILL_RANK]})
    finding = failed.only("missing-on-node")
    assert finding.path == "checkpoints/last.pt" and set(finding.ranks) <= {2, 3}


@pytest.mark.sweep
def test_a_job_that_starts_again_from_nothing_is_caught(job):
    plant(job, "train.py", "first_step = resume(model, optimizer)", "first_step = 0")
    assert "resumed_from" in job.run(job.path).only("metric-mismatch", [0]).message


@pytest.mark.sweep
def test_a_node_that_comes_back_is_taken_in_again(job):
    restart = {"restart": {"node": "node1"}, "when": {"output": "step 22 "}, "for": 1}
    finished = job.run(job.path, set={"faults": [restart], "jobs.train.options.nnodes": 2}).assert_passed()
    assert "step 39 on 4 ranks" in finished.log(0)


@pytest.mark.sweep
def test_nothing_survives_the_loss_of_the_node_that_holds_the_store(job):
    failed = job.run(job.path, set={"faults": [{**KILL_RANK, "kill": {"node": "node0"}}]})
    assert "node0" in failed.only("rank-failed", [0, 1]).message
