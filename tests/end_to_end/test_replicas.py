"""The `replicas` check on real DDP in a real cluster."""

import pytest

TRAINING = """
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 6):
        optimizer.zero_grad()
        {forward}(torch.randn(8, 4)).square().mean().backward()
        if {takes_step}:
            optimizer.step()
    dist.destroy_process_group()
"""


def train(project, forward="model", takes_step="True", **options):
    body = TRAINING.format(forward=forward, takes_step=takes_step)
    return project.torch_job(body, ranks_per_node=2, replicas=True, **options)


def test_correct_training_passes_and_says_what_was_compared(project):
    assert "5 optimizer steps" in train(project).assert_clean().result.check("replicas").summary


def test_a_forward_pass_that_bypasses_ddp(project):
    finding = train(project, forward="(model.module if step >= 3 else model)").only("replica-drift", [0, 1, 2, 3])
    assert "parameter weight" in finding.message and "step 3" in finding.message and ".module" in finding.fix
    assert finding.source == project.line_of("optimizer.step()")


@pytest.mark.parametrize("skipped", [2, 5])
def test_a_step_that_one_rank_skips(project, skipped):
    finding = train(project, takes_step=f"(RANK, step) != (2, {skipped})").only("replica-drift", [2])
    assert f"step {skipped}" in finding.message and finding.nodes == ["node1"]
    assert "rank 2 took 4 steps in all" in finding.evidence


@pytest.mark.sweep
def test_drift_is_found_in_ranks_that_torchrun_starts_cold(project_on_each_runtime):
    options = {"launcher": "torchrun", "warm": False, "timeout": 300}
    train(project_on_each_runtime, takes_step="(RANK, step) != (2, 2)", **options).only("replica-drift", [2])


def test_a_job_without_ddp_is_unknown(project):
    assert "no rank wrapped a model" in project.job("barrier()", replicas=True).unknown()
