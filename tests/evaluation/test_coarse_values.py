"""An accuracy on a few samples often stays the same by chance, which proves neither a cause nor a pass."""

import pytest
from support.evaluation import evaluating_job, holds, mismatch, not_checked

# Unless its evaluation is disturbed, the model answers class 0 for every sample, as a deep one with random weights may.
ONE_CLASS = """
import sys
probe = sys.modules.get("distlab.probe.evaluation.experiment")
answer = int(bool(probe) and probe._Experiment.disturbs == "evaluation")
data = TensorDataset(rows(len(labels := {labels}), seed=2).tensors[0], torch.tensor(labels))
sampler = DistributedSampler(data, shuffle=False)
with torch.no_grad():
    hits = torch.cat([(model(x)[:, 0] * 0 + answer == y).float() for x, y in DataLoader(data, 8, sampler=sampler)])
{combine}
say("accuracy", accuracy.item())
"""
PADDED = "accuracy = reduced(hits.sum()) / sampler.total_size"
UNPADDED = "accuracy = reduced(hits[: len(range(RANK, len(data), WORLD))].sum()) / len(data)"
GATHERED = """
shards = [None] * WORLD
dist.all_gather_object(shards, hits.tolist() + [0.0] * 40)
accuracy = torch.tensor(shards).sum() / sampler.total_size
"""
# Padded to 8, this has 4 of class 0. The sample of class 2 makes the value move when evaluation is disturbed.
BALANCED = [0, 1, 0, 0, 1, 2]


@pytest.mark.parametrize("combine", [PADDED, pytest.param(GATHERED, marks=pytest.mark.sweep)], ids=["sum", "gather"])
def test_an_agreement_that_padding_would_give_too_is_no_pass(project, combine):
    why, _ = not_checked(project, ONE_CLASS.format(labels=BALANCED, combine=combine), ranks_per_node=2)
    assert "even if it counted the padding of 6 samples with 2 repeated ones" in why and "another size" in why


def test_a_job_whose_sums_leave_the_padding_out_holds_with_no_more_runs(project):
    run = evaluating_job(project, ONE_CLASS.format(labels=BALANCED, combine=UNPADDED), ranks_per_node=2)
    assert "accuracy is the same" in run.assert_passed().result.check("evaluation").summary
    assert not list(run.folder.variants.glob("*-weights-*"))


def test_an_agreement_that_a_mean_of_means_would_give_too_is_no_pass(project):
    body = ONE_CLASS.format(labels=[0, 0, 0], combine="accuracy = reduced(hits.mean()) / WORLD")
    why, _ = not_checked(project, body.replace("DistributedSampler(data, shuffle=False)", "range(RANK, 3, WORLD)"))
    assert "even if it were a plain mean over shards of unequal sizes" in why


def test_a_set_that_divides_evenly_holds(project):
    assert "accuracy is the same" in holds(project, ONE_CLASS.format(labels=[0, 1, 0, 2], combine=PADDED))


def test_a_total_that_stays_when_the_others_are_disturbed_is_not_one_share(project):
    body = ONE_CLASS.format(labels=[1, 0, 1, 2, 1], combine=PADDED)
    assert "with 1 repeated one" in mismatch(project, "padding", body).message


def test_an_accuracy_that_padding_nearly_doubles_is_no_sum(project):
    body = ONE_CLASS.format(labels=[0, *[1] * 18], combine=PADDED)
    mismatch(project, "padding", body.replace('== "evaluation"', 'in ("evaluation", "other-ranks")'))


def test_a_value_that_fits_one_share_and_the_total_gets_no_cause(project):
    finding = mismatch(project, "unexplained", ONE_CLASS.format(labels=[1, 0, 0, 0, 0], combine=PADDED))
    assert "too coarse to show whether" in finding.message and "sync_dist" not in finding.fix


def test_a_share_that_no_total_explains_is_still_named(project):
    combine = "accuracy = hits.mean(); reduced(hits.sum())"
    mismatch(project, "one-share", ONE_CLASS.format(labels=[0, 1, 0, 1, 1, 1], combine=combine))
