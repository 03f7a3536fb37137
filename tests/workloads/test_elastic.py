import pytest
from support.workloads import copy_scenario, plant


@pytest.fixture
def job(project):
    return copy_scenario(project, "elastic")


def test_a_checkpoint_without_the_optimizer_ends_at_another_loss(job):
    plant(job, "train.py", '    optimizer.load_state_dict(state["optimizer"])\n', "")
    failed = job.run(job.path)
    assert "final_loss" in failed.only("metric-mismatch", [0]).message
    assert [note.kind for note in failed.result.notes] == ["restart", "restart"]
    assert "step 39 on 2 ranks" in failed.log(0)


@pytest.mark.sweep
def test_a_checkpoint_on_rank_zeros_own_disk_is_missing_on_the_other_node(job):
    plant(job, "scenario.yaml", "  shared: [checkpoints]\n", "")
    plant(job, "train.py", "if not CHECKPOINT.exists():", 'if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":')
    finding = job.run(job.path, set={"jobs.train.options.nnodes": 2}).only("missing-on-node")
    assert finding.path == "checkpoints/last.pt" and set(finding.ranks) <= {2, 3}
