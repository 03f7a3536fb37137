import pytest
from distlab.checks.metrics.check import MetricsCheck
from distlab.history.runs import Run, Runs
from distlab.protocol import events
from distlab.scenario.model.scenario import Scenario
from support.metrics import MetricRun, check_metrics, passes


def reference_runs(scenario, history, variants=None):
    return MetricsCheck().variants(scenario.checks["metrics"], Runs(Run(scenario, history), variants))


def judge_with_references(published, value, references):
    """Drives the reference runs as the runner does, and returns the outcome and how many ran."""

    def finished(number, **shape):
        run = MetricRun(**shape)
        if number is not None:
            run.say(f"loss {number:.6f}")
            run.record("loss", [number])
        run.finish()
        return run

    main, variants = finished(value), {}
    scenario = main.with_checks({"published": published, "equals": "single_process"})
    for reading in main.gather(scenario):
        main.add(reading)
    while needed := reference_runs(scenario, main.history, variants):
        for name, reference in needed.items():
            single = finished(references[len(variants)], nodes=1, ranks_per_node=1)
            for reading in single.gather(reference):
                single.add(reading)
            variants[name] = Run(reference, single.history)
    return check_metrics(scenario, main.history, variants), len(variants)


@pytest.mark.parametrize("published", [{"output": r"loss (\S+)"}, {"recorded": "loss"}])
def test_a_mismatch_is_reported_only_once_a_second_run_confirms_it(published):
    outcome, ran = judge_with_references(published, 0.5, [0.5])
    assert (passes(outcome), ran) == (True, 1)

    outcome, ran = judge_with_references(published, 2.0, [0.5, 0.5])
    (finding,) = outcome.findings
    assert (finding.actual, finding.expected, finding.ranks, ran) == (2.0, 0.5, [0], 2)
    assert "times the number of ranks, 4" in finding.message

    outcome, ran = judge_with_references(published, 2.0, [0.5, 0.6])
    assert (outcome.findings, ran) == ([], 2)
    assert "two single-process runs differ" in outcome.unknown[0]

    outcome, ran = judge_with_references(published, 2.0, [None])
    assert (outcome.findings, ran) == ([], 1)
    assert "gave no value" in outcome.unknown[0]

    outcome, ran = judge_with_references(published, None, [])
    assert (len(outcome.absences), outcome.unknown, ran) == (1, [], 0)


def test_the_reference_is_one_plain_rank_with_the_jobs_that_it_needs():
    equals = {"single_process": {"command": "python eval.py", "env": {"BATCH": 8}}}
    checks = [{"published": {"recorded": name, "job": "train", "rank": 1}, "equals": equals} for name in ("a", "b")]
    scenario = Scenario.model_validate(
        {
            "cluster": {"nodes": 3, "conditions": ["port-thief"], "gpus": 2, "shared": ["data"]},
            "jobs": {
                "store": {"command": "serve", "background": True, "nodes": ["node2"]},
                "prepare": {"command": "prepare"},
                "train": {
                    "command": "train",
                    "after": "prepare",
                    "ranks_per_node": [2, 1, 1],
                    "env": {"SEED": "1"},
                    "options": {"nnodes": "2:3", "max-restarts": 1},
                    "until": {"output": "done", "rank": 3},
                },
                "export": {"command": "export", "after": "train"},
            },
            "checks": {"metrics": checks, "rank_zero_only": [{"path": "out"}]},
            "faults": [{"kill": {"rank": 3}}],
            "expect": ["hang"],
        }
    )
    run = MetricRun()
    run.record("a", {1: 1.0})
    run.record("b", {1: 1.0})
    for job in scenario.jobs:
        run.add(events.JobEnded(job=job, how="finished"))
    (reference,) = reference_runs(scenario, run.history).values()
    assert {name: reference.ranks_by_node(name) for name in reference.jobs} == {
        name: {"node0": 1} for name in ("store", "prepare", "train")
    }
    train = reference.jobs["train"]
    assert (train.command, train.env) == ("python eval.py", {"SEED": "1", "BATCH": "8"})
    assert (train.options, train.until.rank) == ({"max-restarts": 1}, None)
    assert (reference.cluster.conditions, reference.cluster.gpus, reference.cluster.shared) == (
        [],
        1,
        ["data"],
    )
    assert (reference.faults, reference.expect, list(reference.checks)) == ([], None, ["metrics"])
    assert len(reference.checks["metrics"].root) == 2
    assert Scenario.model_validate(reference.model_dump(mode="json", by_alias=True)) == reference
