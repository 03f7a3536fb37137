"""A number with few digits can pass an experiment by chance. Here the job plays the chance, so that it always does."""

import pytest
from distlab.checks.evaluation.check import EvaluationCheck
from distlab.history.runs import Runs
from distlab.lab.stored import StoredRun
from support.evaluation import TRAINED, evaluating_job, holds

LUCKY = """
import sys
probe = sys.modules.get("distlab.probe.evaluation.experiment")
disturbs = probe._Experiment.disturbs if probe else ""
totals = reduced(sums(own_share(rows(37, seed=2))))
say(f"val loss {{totals[0] / totals[2]:.4f}}")
waited = {together} if WORLD > 1 else {disturbed} if disturbs == "evaluation" else 0.005
say(f"Data 0.009 ({{waited:.3f}})")
"""
ONLY_THE_LOSS = "with the same weights, val loss is the same on one rank as on 2"


def test_a_short_value_must_pass_every_repeat(project):
    run = evaluating_job(project, LUCKY.format(together=0.01, disturbed=0.003))
    assert run.only("metric-mismatch").evidence[0] == (
        '"Data (2)" is number 2 after "Data" in the line: Data 0.009 (0.010)'
    )
    check, runs = EvaluationCheck(), StoredRun(run.folder.path)._as_runs()
    repeats = [name for name in runs.variants if "-repeat-" in name]
    assert len(repeats) == 6
    for name in repeats:
        other = "evaluation-disturbed" if "control" in name else "evaluation-control"
        unlucky = Runs(runs.main, runs.variants | {name: runs[other]})
        outcome = check.judge(check.Settings(), unlucky)
        assert (outcome.findings, outcome.unknown, outcome.summary) == ([], [], ONLY_THE_LOSS)
        assert any("Data (2) could not be compared: with so few digits" in each.message for each in outcome.notes)
        assert check.found_settings(check.Settings(), unlucky) == {"evaluation": {"results": ["val loss"]}}

    unrepeated = Runs(runs.main, {name: each for name, each in runs.variants.items() if name not in repeats})
    outcome = check.judge(check.Settings(), unrepeated)
    assert not outcome.findings and "needs to compare Data (2), is not there" in outcome.unknown[0]


@pytest.mark.parametrize("together", [0.01, 0.005])
def test_a_flicker_of_the_last_digit_makes_no_result(project, together):
    assert holds(project, LUCKY.format(together=together, disturbed=0.004)) == ONLY_THE_LOSS


def test_a_meter_of_training_that_varies_before_any_evaluation_is_no_result(project):
    body = """
    import sys
    probe = sys.modules.get("distlab.probe.evaluation.experiment")
    waited = 0.01 if WORLD > 1 else 0.003 if probe and probe._Experiment.disturbs == "evaluation" else 0.005
    wrapped = DDP(model)
    for words in ("ETA 0h TRAIN", "TRAIN"):
        fit(wrapped.train(), batches(split_loader(rows(64)), epochs=1))
        say(f"{words} | Data 0.009 ({waited:.3f})")
        model.eval()
        totals = reduced(sums(own_share(rows(37, seed=2))))
        say(f"val loss {totals[0] / totals[2]:.4f}")
    """
    start = TRAINED.replace("fit(model, batches(split_loader(rows(64)), epochs=1))\n", "")
    run = evaluating_job(project, body, start=start).assert_passed()
    assert run.result.check("evaluation").summary == ONLY_THE_LOSS
    assert not list(run.folder.variants.glob("*-repeat-*"))


TWIN_SHARES = """
twins = TensorDataset(*(each.repeat_interleave(2, 0) for each in rows(20, seed=2).tensors))
totals = sums(own_share(twins))
{}
print("accuracy", (totals[1] / totals[2]).item())
"""
THROUGH_A_STORE = """
store = dist.distributed_c10d._get_default_store()
store.set(f"totals{RANK}", json.dumps(totals.tolist()))
totals = sum(torch.tensor(json.loads(store.get(f"totals{rank}"))) for rank in range(WORLD))
dist.barrier()
"""


def test_a_ranks_own_value_that_equals_the_whole_is_no_pass(project):
    assert "each rank publishes its own accuracy" in evaluating_job(project, TWIN_SHARES.format("")).unknown()


def test_shares_that_are_combined_with_no_collective_still_hold(project):
    assert "accuracy is the same" in holds(project, TWIN_SHARES.format(THROUGH_A_STORE))
