"""A job with its number of ranks typed in cannot run on one, and each check that needs that says so at once."""

import pytest
from distlab.lab.stored import StoredRun
from support.evaluation import evaluating_job

START = 'dist.init_process_group("gloo", rank=RANK, world_size=2)\n'
BODY = """
fit(model := DDP(net()), batches(split_loader(rows(64))))
loss = evaluate(model, split_loader(rows(32, seed=2)))
if RANK == 0:
    print("loss", loss)
dist.destroy_process_group()
"""
METRICS = r"checks.metrics=[{published: {output: 'loss (\S+)'}, equals: single_process}]"


@pytest.mark.parametrize(
    "options",
    [{"check": ["evaluation"]}, {"check": ["gradients"]}, {"check": [], "set": [METRICS]}],
    ids=["evaluation", "gradients", "metrics"],
)
def test_the_cause_is_named_without_waiting_for_a_hang(project, options):
    run = evaluating_job(project, BODY, start=START, joins=False, **options)
    why = run.unknown()
    assert f"asked for a group of 2 at {project.line_of('world_size=2')}" in why
    assert "'$NNODES' and '$NPROC_PER_NODE'" in why
    endings = {each.history.ending("main").how for each in StoredRun(run.folder.path)._as_runs().variants.values()}
    assert "failed" in endings and not endings & {"stalled", "timeout"}
