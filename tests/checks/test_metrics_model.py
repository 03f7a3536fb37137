from pathlib import Path

import pytest
from distlab.checks.metrics.settings import MetricCheck
from distlab.scenario.loading.schema import json_schema
from pydantic import ValidationError
from ruamel.yaml import YAML

LOSS = {"recorded": "loss"}
PUBLISHED = {"json": "m.json", "key": "a.b"}


@pytest.mark.parametrize(
    "equals",
    [
        0,
        "1e-5",
        "single_process",
        "every_rank",
        {"single_process": None},
        {"single_process": {"command": ["python", "a.py"], "env": {"BATCH": 8}}},
        {"at_most": 0},
        {"at_least": 1, "at_most": 2},
        {"source": {"output": r"(?P<step>\d+) (\S+)", "rank": 1, "job": "b"}},
        {"weighted_mean": {"csv": "{rank}.csv", "key": "x"}, "weight": {"csv": "{rank}.csv", "key": "n"}},
        {"sum": LOSS, "divided_by": {"recorded": "n"}, "gaps": "skip"},
        {"count": {"tune": "results", "where": {"status": "TERMINATED"}}, "over": "trials"},
    ],
)
@pytest.mark.parametrize("options", [{}, {"exclude_none": True}, {"exclude_defaults": True}])
def test_a_dumped_check_loads_back_equal(equals, options):
    check = MetricCheck.model_validate({"published": PUBLISHED, "equals": equals})
    assert MetricCheck.model_validate(check.model_dump(mode="json", by_alias=True, **options)) == check


@pytest.mark.parametrize("given", [{}, {"tolerance": 1e-5}])
@pytest.mark.parametrize("options", [{}, {"exclude_defaults": True}])
def test_a_dumped_check_remembers_whether_its_tolerance_was_given(given, options):
    check = MetricCheck.model_validate({"published": PUBLISHED, "equals": 1, **given})
    assert MetricCheck.model_validate(check.model_dump(by_alias=True, **options)).has_own_tolerance == bool(given)


def test_options_mean_the_same_wherever_they_are_written():
    spellings = [
        {"equals": {"mean": LOSS, "over": "steps"}, "tolerance": 0.1},
        {"equals": {"mean": LOSS, "tolerance": 0.1}, "over": "steps"},
        {"equals": {"mean": {**LOSS, "over": "steps"}}, "tolerance": 0.1},
    ]
    first, *others = (MetricCheck.model_validate({"published": PUBLISHED, **each}) for each in spellings)
    assert (first.equals.over, first.tolerance) == ("steps", 0.1)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("published", "equals", "words"),
    [
        ({"key": "a"}, 1, "exactly one of json"),
        ({"json": "a", "csv": "b"}, 1, "this has json and csv"),
        ({"csv": "a"}, 1, "needs `key`"),
        ({"output": "loss"}, 1, "one group"),
        ({"output": "(a) (b)"}, 1, "one group"),
        ({"recorded": "a", "key": "b"}, 1, "does not apply"),
        (PUBLISHED, "mean", "not 'mean'"),
        (PUBLISHED, True, "not True"),
        (PUBLISHED, float("nan"), "finite"),
        (PUBLISHED, {"mean": LOSS, "sum": LOSS}, "this has mean and sum"),
        (PUBLISHED, {"mean": LOSS, "weight": LOSS}, "only to weighted_mean"),
        (PUBLISHED, {"weighted_mean": PUBLISHED}, "add `weight:`"),
        (PUBLISHED, {"at_least": 2, "at_most": 1}, "no value could pass"),
    ],
)
def test_a_bad_check_says_what_is_wrong(published, equals, words):
    with pytest.raises(ValidationError, match=words):
        MetricCheck.model_validate({"published": published, "equals": equals})


def test_an_unknown_key_is_reported_at_its_own_place_with_the_nearest():
    with pytest.raises(ValidationError) as caught:
        MetricCheck.model_validate({"published": {"jsn": "a"}, "equals": {"mean": {**LOSS, "rnak": 1}}})
    published, operand = caught.value.errors()
    assert (published["loc"][:1], operand["loc"][:2]) == (("published",), ("equals", "mean"))
    assert "json" in published["msg"]
    assert "rank" in operand["msg"]


def test_the_schema_allows_the_short_forms():
    definitions = json_schema()["$defs"]
    number, words, mapping = definitions["Equals"]["anyOf"]
    assert (number, words) == ({"type": "number"}, {"enum": ["single_process", "every_rank"]})
    assert "weighted_mean" in mapping["properties"]
    assert "json" in definitions["Source"]["properties"]


def test_the_manuals_examples_are_valid():
    page = (Path(__file__).parents[2] / "docs/reference/checks/metrics.md").read_text()
    examples = YAML(typ="safe").load(page.split("## Examples")[1].split("```")[1].removeprefix("yaml"))
    assert [MetricCheck.model_validate(each).equals.form for each in examples] == [
        "mean",
        "mean",
        "count",
        "max",
        "sum",
    ]
