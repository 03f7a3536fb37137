import pytest
from support.workloads import copy_scenario, plant

FAULTS_ALONE = {"skip": ["resume"]}


@pytest.fixture
def job(project):
    return copy_scenario(project, "resume")


def test_a_checkpoint_that_is_saved_in_place_is_torn_by_the_kill(job):
    plant(job, "train.py", 'CHECKPOINT.with_suffix(".partial")', "CHECKPOINT")
    finding = job.run(job.path, **FAULTS_ALONE).only("rank-failed")
    assert finding.source == job.line_of("torch.load", "train.py") and "temporary name" in finding.fix
    assert f"bytes of checkpoints/last.pt at {job.line_of('torch.save', 'train.py')}" in finding.evidence[-1]


@pytest.mark.sweep
def test_a_job_that_ignores_its_warning_outlasts_the_grace(job):
    plant(job, "train.sbatch", "USR1@60", "USR1@2")
    plant(job, "train.py", "lambda *_: warned.set()", "lambda *_: threading.Event().wait()")
    assert "grace-outlasted" in job.run(job.path, **FAULTS_ALONE).kinds


@pytest.mark.sweep
def test_a_scheduler_that_is_not_restored_is_caught(job):
    plant(job, "train.py", ', "scheduler": scheduler}', "}")
    assert "learning-rate" in job.run(job.path).only("resume-mismatch").what
