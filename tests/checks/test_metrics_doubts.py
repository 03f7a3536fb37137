"""Values that seem to agree and prove nothing, each beside correct code that looks much the same."""

import json
import math

import pytest
from support.metrics import MetricRun, passes

LOSS = {"recorded": "loss"}
TABLE, IN_JSON = {"csv": "m.csv", "key": "loss"}, {"json": "m.json", "key": "loss"}
SMALL = {"at_most": 2}


@pytest.fixture
def run(tmp_path):
    return MetricRun(tmp_path)


def gist(outcome):
    if outcome.findings or outcome.absences:
        return "fail"
    return "unknown" if outcome.unknown else "note" if outcome.notes else "pass"


def save_steps(run, values):
    run.save("m.csv", "step,loss\n" + "".join(f"{step},{value}\n" for step, value in values.items()))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("1__", {}, "unknown"),
        ("111_", {"at": "last"}, "unknown"),
        ("11_11", {}, "unknown"),
        ("1_1", {}, "unknown"),
        ("11_11", {"at": "last"}, "note"),
        ("1__1__1__", {}, "note"),
        ("1__1__1___", {}, "unknown"),
        ("___1", {}, "note"),
        ("111", {}, "pass"),
    ],
)
@pytest.mark.parametrize("source", [TABLE, IN_JSON])
def test_blanks_that_may_be_nan_are_not_dropped_in_silence(run, source, cells, options, expected):
    save_steps(run, dict(enumerate(cell.strip("_") for cell in cells)))
    run.save("m.json", json.dumps([{"step": n, "loss": None if c == "_" else 1} for n, c in enumerate(cells)]))
    assert gist(run.judge(source, SMALL, **options)) == expected
    assert gist(run.judge({**source, "skip_nan": True}, SMALL, **options)) == "pass"


@pytest.mark.parametrize(
    ("path", "table", "expected"),
    [
        ("m.csv", "epoch,loss,step,val\n0,1,1,\n0,1,2,\n0,,2,5\n1,1,3,\n1,,3,5\n", "pass"),
        ("logs/version_0/metrics.csv", "acc,loss,step\n1,1,1\n1,,2\n", "pass"),
        ("m.csv", "acc,loss,step\nnan,1,1\n1,,2\n", "pass"),
        ("m.csv", "acc,loss,step\n1,1,1\n1,,2\n", "unknown"),
        ("m.csv", 'loss\n1\n""\n', "unknown"),
        ("m.csv", "acc,loss\n1,1\n,\n", "note"),
    ],
)
def test_a_loggers_empty_cells_are_no_nan(run, path, table, expected):
    run.save(path, table)
    assert gist(run.judge({"csv": path, "key": "loss"}, SMALL)) == expected


@pytest.mark.parametrize(
    ("cells", "recorded", "expected"),
    [
        ("111_11", "111111", "fail"),
        ("11111_", "111111", "fail"),
        ("1__11111", "11111111", "fail"),
        ("111_11", "111_11", "unknown"),
        ("111_11", "111n11", "unknown"),
        ("11_1_11", "1111111", "unknown"),
        ("1111111111____11", "1" * 16, "unknown"),
        ("1__1__1", "1111111", "note"),
    ],
)
@pytest.mark.parametrize("source", [TABLE, IN_JSON])
def test_a_hole_in_a_full_column_is_wrong_where_the_ranks_have_a_value(run, source, cells, recorded, expected):
    for step, cell in enumerate(recorded):
        if cell != "_":
            run.record("loss", [1.0 if cell == "1" else math.nan] * 4, step=step)
    save_steps(run, dict(enumerate(cell.strip("_") for cell in cells)))
    run.save("m.json", json.dumps([{"step": n, "loss": None if c == "_" else 1} for n, c in enumerate(cells)]))
    outcome = run.judge(source, {"mean": LOSS})
    assert gist(outcome) == expected
    assert expected != "fail" or f"is empty at step {cells.index('_')}" in outcome.findings[0].message
    assert gist(run.judge({**source, "skip_nan": True}, {"mean": LOSS, "gaps": "skip"})) == "pass"


@pytest.mark.parametrize("path", ["m.csv", "logs/version_0/metrics.csv"])
def test_a_loggers_row_for_other_metrics_is_no_hole(run, path):
    for step in range(6):
        run.record("loss", [1.0] * 4, step=step)
    run.save(path, "step,loss,val\n0,1,\n1,1,\n2,1,\n3,,5\n4,1,\n5,1,\n5,,5\n")
    assert passes(run.judge({"csv": path, "key": "loss"}, {"mean": LOSS}))


@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_infinity_equals_nothing(run, infinity):
    run.record("loss", [infinity] * 4)
    run.save("m.json", json.dumps({"loss": infinity}))
    assert "had infinity" in run.judge(IN_JSON, {"mean": LOSS}).findings[0].message
    assert run.judge(LOSS, "every_rank").findings[0].ranks == [0, 1, 2, 3]
    assert {gist(run.judge(IN_JSON, bound)) for bound in (SMALL, {"at_least": 0})} == {"fail"}


@pytest.mark.parametrize(
    ("each", "published", "options", "expected"),
    [
        (320_291, 1_281_164, {}, "pass"),
        (320_291, 1_281_166, {}, "fail"),
        (320_291, 1_281_166, {"tolerance": 1e-5}, "pass"),
        (320_291, 1_281_166, {"abs_tolerance": 2}, "pass"),
        (320_291.25, 1_281_166, {}, "pass"),
        (25_000_001, 100_000_000, {}, "fail"),
        (25_000_002, 100_000_016, {}, "pass"),
        (25_000_001, 100_000_005, {}, "fail"),
        (1e18, 4.000001e18, {}, "pass"),
    ],
)
def test_whole_numbers_compare_exactly_unless_they_may_be_large_floats(run, each, published, options, expected):
    run.record("loss", [each] * 4)
    run.save("m.json", json.dumps({"loss": published}))
    run.say(f"loss {published}")
    for source in (IN_JSON, {"output": r"loss (\S+)"}):
        assert gist(run.judge(source, {"sum": LOSS}, **options)) == expected


@pytest.mark.parametrize("equals", ["every_rank", {"mean": IN_JSON}, {"source": {**IN_JSON, "json": "./m.json"}}])
def test_a_value_is_not_compared_with_itself(tmp_path, equals):
    run = MetricRun(tmp_path, nodes=1)
    run.save("m.json", '{"loss": 1}')
    assert "compared with itself" in run.judge(IN_JSON, equals).unknown[0]


def test_files_of_two_nodes_and_two_keys_of_one_file_are_compared(run):
    for rank in (0, 2):
        run.save("m.json", '{"loss": 1, "best": 1}', rank)
    assert "which see 2 files" in run.judge(IN_JSON, "every_rank").summary
    assert passes(run.judge(IN_JSON, {"source": {**IN_JSON, "key": "best"}}))


@pytest.mark.parametrize(
    ("published", "recorded", "expected"),
    [
        ([0, *range(9, 100, 10)], range(0, 100, 10), "unknown"),
        (range(0, 101, 10), [100], "unknown"),
        ([0, *range(9, 100, 10), 100], range(0, 101, 10), "unknown"),
        (range(101), range(0, 101, 50), "pass"),
        (range(0, 101, 50), range(101), "pass"),
        (range(0, 701, 10), range(0, 701, 7), "pass"),
    ],
)
def test_steps_that_meet_only_by_chance_are_unknown(run, published, recorded, expected):
    for step in recorded:
        run.record("loss", [1.0] * 4, step=step)
    save_steps(run, dict.fromkeys(published, 1))
    assert gist(run.judge(TABLE, {"mean": LOSS})) == expected


@pytest.mark.parametrize(
    ("other", "where", "expected"),
    [
        ("Val,1", "val", "note"),
        ("V al,9", "val", "unknown"),
        ("train,9", "val", "pass"),
        ("Val,1", ["val", "Val"], "pass"),
    ],
)
def test_where_says_when_it_skips_another_spelling(run, other, where, expected):
    run.save("m.csv", f"split,loss\nval,1\n{other}\n")
    outcome = run.judge({**TABLE, "where": {"split": where}}, SMALL)
    assert gist(outcome) == expected
    assert (repr(other[:-2]) in "".join([*outcome.unknown, *(each.message for each in outcome.notes)])) == (
        expected != "pass"
    )


@pytest.mark.parametrize(("published", "expected"), [(1.5, "pass"), (1.25, "fail")])
def test_a_stopped_job_may_have_gone_on_since_it_published(run, published, expected):
    for step in range(3):
        run.record("loss", [step, step, step + 1, step + 1], step=step)
    run.record("loss", {0: 3}, step=3)
    run.save("m.json", json.dumps({"loss": published}))
    run.finish("until")
    assert gist(run.judge(IN_JSON, {"mean": LOSS})) == expected


def test_a_stopped_job_may_have_recorded_a_value_and_not_yet_its_weight(run):
    for step in range(4):
        run.record("loss", [1.0] * 4, step=step)
        run.record("count", [2] * (4 if step < 3 else 3), step=step)
    save_steps(run, dict.fromkeys(range(3), 1))
    equals = {"weighted_mean": LOSS, "weight": {"recorded": "count"}}
    assert gist(run.judge(TABLE, equals)) == "fail"
    run.finish("until")
    assert gist(run.judge(TABLE, equals)) == "pass"


@pytest.mark.parametrize(("published", "expected"), [([0], "unknown"), ([0, 1], "fail"), ([1], "fail")])
def test_a_value_of_the_first_step_alone_does_not_show_how_often_a_job_logs(run, published, expected):
    for step in range(5):
        run.record("loss", [1.0] * 4, step=step)
    save_steps(run, dict.fromkeys(published, 1))
    assert gist(run.judge(TABLE, {"mean": LOSS})) == expected


def test_what_a_stopped_job_had_yet_to_publish_is_unknown(run):
    run.save("m.json", "")
    assert gist(run.judge(IN_JSON, SMALL)) == "fail"
    run.finish("until")
    assert gist(run.judge(IN_JSON, SMALL)) == "unknown"
