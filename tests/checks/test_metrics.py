import json
import math
from fractions import Fraction

import pytest
from distlab.protocol import events
from hypothesis import given, settings
from hypothesis import strategies as st
from support.metrics import MetricRun, check_metrics, passes

LOSS = {"recorded": "loss"}
PRINTED = {"output": r"loss (\S+)"}
STEPPED = {"output": r"step (?P<step>\d+) loss (?P<value>\S+)"}
VALUES, WEIGHTS = [2.0, 7.0, 1.0, 13.0], [1, 3, 2, 4]
WEIGHTED_MEAN = 7.7


@pytest.fixture
def run(tmp_path):
    return MetricRun(tmp_path)


def only(findings):
    (finding,) = findings
    assert finding.kind == "metric-mismatch"
    return finding


def record_steps(run, steps):
    """The mean over ranks is the step plus 1.5."""
    for step in steps:
        run.record("loss", [step + rank for rank in range(4)], step=step)


def say_steps(run, steps, offset=1.5):
    run.say("\n".join(f"step {step} loss {step + offset:.4f}" for step in steps))


@pytest.mark.parametrize(
    ("function", "right"),
    {"mean": 5.75, "weighted_mean": WEIGHTED_MEAN, "sum": 23, "min": 1, "max": 13, "count": 4}.items(),
)
def test_each_function_passes_its_value_and_fails_another(run, function, right):
    run.record("loss", VALUES, WEIGHTS)
    run.save("m.json", json.dumps({"good": right, "bad": right * 1.001}))
    assert passes(run.judge({"json": "m.json", "key": "good"}, {function: LOSS}))
    finding = only(run.judge({"json": "m.json", "key": "bad"}, {function: LOSS}).findings)
    assert (finding.expected, finding.actual) == (right, right * 1.001)
    assert (finding.job, finding.ranks, finding.nodes, finding.path) == ("train", [0], ["node0"], "m.json")
    assert finding.source.endswith("train.py:41")
    assert "rank 3 (node1): 13 (weight 4)" in finding.evidence
    assert "it matches" not in finding.message


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (2, "rank 0's value alone"),
        (7, "rank 1's value alone"),
        (9, "the ranks of node1 alone"),
        (23, "the sum of the ranks' values"),
        (13, "the maximum"),
        (77 / 4, "divided by the number of ranks or peers"),
        (WEIGHTED_MEAN * 4, "times the number of ranks"),
        (WEIGHTED_MEAN / 4, "the right value divided by the number of ranks"),
        (100, "another metric, acc"),
        ((2 + 300 + 2 + 400) / 10, "a mix of keys, with acc from ranks 1, 3"),
    ],
)
def test_a_wrong_value_is_named_by_its_formula(run, value, words):
    run.record("loss", VALUES, WEIGHTS)
    run.record("acc", [100.0] * 4, WEIGHTS)
    run.say(f"loss {value:.6f}")
    assert words in only(run.judge(PRINTED, {"weighted_mean": LOSS}).findings).message


def test_values_of_many_batches_are_pooled_and_a_mean_of_means_is_named(run):
    run.record("loss", [1.0, 2.0, 3.0, 4.0], [2] * 4)
    run.record("loss", {0: 9.0}, [2])
    run.say("loss 3.8000\nmean 3.5000")
    assert passes(run.judge(PRINTED, {"weighted_mean": LOSS}))
    assert "a mean of means" in only(run.judge({"output": r"mean (\S+)"}, {"weighted_mean": LOSS}).findings).message


def test_nan_is_a_finding_that_names_its_rank(run):
    run.record("loss", [1.0, 1.0, math.nan, 1.0])
    run.say("loss nan\nsafe 1.00")
    finding = only(run.judge(PRINTED, {"max": LOSS}).findings)
    assert (finding.actual, finding.expected) == (None, None)
    assert "is NaN; rank 2 had NaN" in finding.message
    assert passes(run.judge({"output": r"safe (\S+)"}, {"mean": {**LOSS, "skip_nan": True}}))
    for equals in (1, {"at_most": 1}, {"at_least": 1}):
        assert only(run.judge(PRINTED, equals).findings).actual is None


def test_an_empty_shard_has_no_say_but_zero_weight_everywhere_fails(run):
    run.record("loss", [1.0, 1.0, 1.0, math.nan], [1, 1, 1, 0])
    run.record("none", [1.0] * 4, [0] * 4)
    run.say("loss 1.00")
    assert passes(run.judge(PRINTED, {"weighted_mean": LOSS}))
    assert "add up to zero" in only(run.judge(PRINTED, {"weighted_mean": {"recorded": "none"}}).findings).message


def test_a_weighted_mean_without_any_weights_gets_a_note(run):
    run.record("loss", VALUES)
    run.record("weighed", VALUES, [1] * 4)
    run.say("loss 5.75")
    (note,) = run.judge(PRINTED, {"weighted_mean": LOSS}).notes
    assert "has no weights" in note.message
    assert not run.judge(PRINTED, {"weighted_mean": {"recorded": "weighed"}}).notes


def test_a_rank_with_no_values_fails_all_but_a_count(run):
    run.record("loss", [3.0] * 3)
    run.say("loss 3")
    finding = only(run.judge(PRINTED, {"mean": LOSS}).absences)
    assert "is missing for rank 3 (node1)" in finding.message
    assert finding.ranks == [0]
    assert passes(run.judge(PRINTED, {"count": LOSS}))
    assert "the nearest: loss" in only(run.judge(PRINTED, {"count": {"recorded": "los"}}).absences).message


@pytest.mark.parametrize(
    ("content", "words"), [(None, "missing"), ("", "empty"), ('{"a": [', "cut short"), ('{"a": []}', "empty")]
)
def test_an_absent_value_says_how(run, content, words):
    if content is not None:
        run.save("m.json", content)
    outcome = run.judge({"json": "m.json", "key": "a"}, 1)
    assert f"is {words} for rank 0" in only(outcome.absences).message
    assert not outcome.findings


def test_a_source_that_was_never_read_is_unknown(run):
    outcome = check_metrics(run.with_checks({"published": PRINTED, "equals": 1}), run.history)
    assert "before it was read" in outcome.unknown[0]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (range(10), None),
        ([0, 4, 8], None),
        ([9], None),
        (range(9), "is cut short: it has steps 0 to 8"),
        ([0, 4], "is cut short"),
        (range(11), "goes on after the recorded loss is cut short"),
        ([20, 21], "no step to compare"),
    ],
)
def test_series_are_matched_by_step(run, steps, words):
    record_steps(run, range(10))
    say_steps(run, steps)
    outcome = run.judge(STEPPED, {"mean": LOSS})
    assert words in only(outcome.absences).message if words else passes(outcome)


def test_series_without_steps_are_matched_by_position(run):
    record_steps(run, range(3))
    say_steps(run, range(2))
    assert "cut short: it has 2 values" in only(run.judge(PRINTED, {"mean": LOSS}).absences).message
    say_steps(run, [2])
    assert passes(run.judge(PRINTED, {"mean": LOSS}))


def test_one_wrong_step_fails_unless_only_the_last_counts(run):
    record_steps(run, range(3))
    say_steps(run, [0], offset=0)
    say_steps(run, [1, 2])
    finding = only(run.judge(STEPPED, {"mean": LOSS}).findings)
    assert "is 0 at step 0" in finding.message
    assert "1 of 3 compared values differ" in finding.evidence
    assert passes(run.judge(STEPPED, {"mean": LOSS}, at="last"))
    record_steps(run, [3])
    assert only(run.judge(STEPPED, {"mean": LOSS}, at="last").findings).expected == 4.5


def test_a_job_that_the_lab_stopped_may_end_unevenly(run):
    record_steps(run, range(3))
    run.record("loss", {0: 3.0}, step=3)
    say_steps(run, range(4))
    assert "at step 3" in only(run.judge(STEPPED, {"mean": LOSS}).absences).message
    run.finish("until")
    assert passes(run.judge(STEPPED, {"mean": LOSS}))


def test_a_failed_jobs_stale_summary_is_a_consequence(run):
    record_steps(run, range(3))
    run.say("loss 2.500")
    assert only(run.judge(PRINTED, {"mean": LOSS}).findings).expected == 3.5
    run.finish("failed")
    outcome = run.judge(PRINTED, {"mean": LOSS})
    assert (len(outcome.absences), outcome.findings) == (1, [])


def test_after_a_restart_on_fewer_ranks_the_new_attempts_steps_replace_the_old(run):
    record_steps(run, range(3))
    say_steps(run, range(3))
    run.record("total", [100.0] * 4)
    for rank in range(4):
        run.by(rank, events.Exited, status=1)
    del run.plan["node1"]
    run.world = 2
    run.start_ranks()
    for step in (2, 3):
        run.record("loss", [step + 10, step + 12], step=step)
    say_steps(run, [2, 3], offset=11)
    run.record("total", [1.0, 2.0])
    run.say("total 3.00")
    assert passes(run.judge(STEPPED, {"mean": LOSS}))
    assert passes(run.judge({"output": r"total (\S+)"}, {"sum": {"recorded": "total"}}))


def test_two_writers_of_one_step_cannot_hide_behind_the_last(run):
    record_steps(run, [0])
    run.save("m.csv", "step,loss\n0,3\n0,1.5\n")
    assert only(run.judge({"csv": "m.csv", "key": "loss"}, {"mean": LOSS}).findings).actual == 3


def test_a_ratio_of_sums_over_peers_that_skip_steps(run):
    for step, losses, counts in (
        (1, {0: 2.0, 1: 4.0, 2: 6.0}, {0: 1, 1: 2, 2: 3}),
        (2, {0: 1.0, 3: 9.0}, {0: 1, 3: 3}),
    ):
        run.record("loss", losses, step=step)
        run.record("mini", counts, step=step)
    run.save("m.csv", f"step,skip,carry,peers,bug\n1,2,2,3,4\n2,2.5,{20 / 9},2,5\n")
    ratio = {"sum": LOSS, "divided_by": {"recorded": "mini"}}
    for gaps in ("skip", "carry"):
        assert passes(run.judge({"csv": "m.csv", "key": gaps}, {**ratio, "gaps": gaps}))
    assert passes(run.judge({"csv": "m.csv", "key": "peers"}, {"count": LOSS}))
    assert "for rank 3" in only(run.judge({"csv": "m.csv", "key": "skip"}, ratio).absences).message
    finding = only(run.judge({"csv": "m.csv", "key": "bug"}, {**ratio, "gaps": "skip"}).findings)
    assert "divided by the number of ranks or peers" in finding.message


def test_a_window_averages_each_ranks_last_values(run):
    record_steps(run, range(6))
    say_steps(run, [2, 5], offset=0.5)
    assert passes(run.judge(STEPPED, {"mean": LOSS, "window": 3}))
    assert only(run.judge(STEPPED, {"mean": LOSS, "window": 2}).findings).expected == 3


def test_functions_over_steps_trials_and_everything(run):
    record_steps(run, range(3))
    run.save("t/a.json", '{"x": [9, 1]}')
    run.save("t/b.json", '{"x": [2, 3]}')
    run.say("loss 3.000")
    trials = {"json": "t", "key": "x"}
    assert passes(run.judge(PRINTED, {"max": trials, "over": "trials"}))
    assert passes(run.judge(PRINTED, {"sum": LOSS, "over": "steps"}))
    assert passes(run.judge(PRINTED, {"mean": {**LOSS, "rank": 2}, "over": "steps"}))
    assert only(run.judge(PRINTED, {"count": trials, "over": "trials"}).findings).expected == 2
    assert only(run.judge(PRINTED, {"count": {**trials, "where": {"x": 0}}, "over": "trials"}).findings).expected == 0
    assert only(run.judge(PRINTED, {"mean": LOSS, "over": "all"}).findings).expected == 2.5


def test_weights_from_another_source(run):
    for rank in range(4):
        run.say(f"mine {VALUES[rank]:.5f} of {WEIGHTS[rank]}", rank)
    run.say("loss 7.70000\nplain 5.75000")
    equals = {"weighted_mean": {"output": r"mine (\S+)"}, "weight": {"output": r"of (\d+)"}}
    assert passes(run.judge(PRINTED, equals))
    assert only(run.judge({"output": r"plain (\S+)"}, equals).findings).expected == WEIGHTED_MEAN


def test_workers_without_a_rank_count(run):
    for value in (1.0, 3.0):
        worker = run.spawn("node1")
        run.add(events.Identified(process=worker, role="worker"))
        run.add(events.Recorded(process=worker, name="loss", value=value))
    run.say("loss 2.00")
    assert passes(run.judge(PRINTED, {"mean": LOSS}))


@pytest.mark.parametrize(
    ("printed", "equals", "options", "is_right"),
    [
        ("0.12", 0.1249, {}, True),
        ("0.12", 0.1251, {}, False),
        ("0.12", 0.1249, {"abs_tolerance": 1e-3}, False),
        ("0.12000", 0.13, {"tolerance": 0.1}, True),
        ("1.0000090", 1, {}, True),
        ("1.0000110", 1, {}, False),
        ("1", {"at_most": 0.6}, {}, False),
        ("1", {"at_most": 1, "at_least": 1}, {}, True),
        ("1", {"at_least": 2}, {}, False),
        ("inf", {"at_most": 2}, {}, False),
        ("4", {"source": {"output": r"other (\S+)"}}, {}, False),
        ("3.2", {"source": {"output": r"other (\S+)"}}, {}, True),
    ],
)
def test_tolerances_and_bounds(run, printed, equals, options, is_right):
    run.say(f"loss {printed}\nother 3")
    outcome = run.judge(PRINTED, equals, **options)
    assert (passes(outcome), len(outcome.findings)) == (is_right, not is_right)


@pytest.mark.parametrize(
    ("values", "odd"),
    [
        ([1, 1, 1, 1], None),
        ([1, 1, 2, 1], [2]),
        ([2, 1, 1, 1], [0]),
        ([1, 1, 2, 2], [0, 1, 2, 3]),
        ([math.nan, 1, 1, 1], [0]),
        ([math.nan] * 4, [0, 1, 2, 3]),
    ],
)
def test_every_rank_names_the_odd_ones(run, values, odd):
    run.record("loss", values)
    outcome = run.judge(LOSS, "every_rank")
    assert only(outcome.findings).ranks == odd if odd else passes(outcome)


def test_every_rank_fails_a_rank_with_fewer_values_or_none(run):
    run.record("loss", [1.0] * 3)
    assert only(run.judge(LOSS, "every_rank").absences).ranks == [3]
    run.record("loss", [1.0] * 4)
    assert only(run.judge(LOSS, "every_rank").absences).ranks == [3]


CELL = st.tuples(st.integers(-(10**6), 10**6).map(lambda n: n / 64), st.integers(1, 50))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    table=st.lists(st.lists(CELL, min_size=4, max_size=4), min_size=1, max_size=5),
    function=st.sampled_from(["mean", "weighted_mean", "sum", "min", "max", "count"]),
    digits=st.integers(1, 8),
    data=st.data(),
)
def test_exact_answers_pass_and_any_one_wrong_step_is_found(table, function, digits, data):
    def exact(row):
        numbers = [Fraction(number) for number, _ in row]
        weighted = sum(Fraction(number) * weight for number, weight in row) / sum(weight for _, weight in row)
        answers = {"mean": sum(numbers) / 4, "sum": sum(numbers), "min": min(numbers), "max": max(numbers)}
        return float({**answers, "weighted_mean": weighted, "count": 4}[function])

    spoiled = data.draw(st.none() | st.integers(0, len(table) - 1))
    run = MetricRun()
    for step in data.draw(st.permutations(range(len(table)))):
        run.record("loss", *zip(*table[step], strict=True), step=step)
        value = exact(table[step])
        value += (abs(value) * 1e-4 + 2 * 10**-digits + 1e-7) * (step == spoiled)
        run.say(f"step {step} loss {value:.{digits}f}")
    outcome = run.judge(STEPPED, {function: LOSS})
    if spoiled is None:
        assert passes(outcome)
    else:
        assert f"at step {spoiled}," in only(outcome.findings).message
        assert only(outcome.findings).expected == pytest.approx(exact(table[spoiled]))
