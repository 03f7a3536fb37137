"""Each kind's example does what its text says."""

import pytest
from distlab.report.explaining.catalogue import built_in_kinds
from support.needs import require

QUICK = ("write-conflict", "same-order")
KINDS = [pytest.param(kind, marks=[] if kind in QUICK else [pytest.mark.sweep]) for kind in built_in_kinds()]

pytestmark = pytest.mark.needs("namespaces", "torch")
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _what_its_conditions_need(example):
    if "nfs" in example.command:
        require("fuse")


@each_kind
def test_the_broken_form_gives_that_kind_alone(kind, example, example_runner):
    result, output = example_runner.run(example, "broken")
    assert (result.verdict, {each.kind for each in result.findings}) == ("fail", {kind}), output


@each_kind
def test_the_fixed_form_passes(kind, example, example_runner):
    result, output = example_runner.run(example, "fixed")
    assert result.verdict == "pass", output


@each_kind
def test_accepting_it_turns_it_into_a_note(kind, example, example_runner):
    result, output = example_runner.run(example, "broken", example.accept)
    assert result.verdict == "pass", output
    assert any(each.kind == kind and each.message.startswith("accepted") for each in result.notes), output


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("missing-on-node", ["--shared", "out"]),
        ("world-mismatch", ["--nodes", "1"]),
        ("rank-failed", ["--set", "expect=[rank-failed]"]),
        ("timeout", ["--until-step", "3"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_the_other_ways_that_a_text_offers_leave_no_failure(kind, options, example, example_runner):
    result, output = example_runner.run(example, "broken", options)
    assert result.verdict == "pass", output


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["metric-mismatch"])
def test_ignoring_the_only_result_leaves_the_check_unknown(kind, example, example_runner):
    result, output = example_runner.run(example, "broken", ["--set", "checks.evaluation.ignore=[val_loss]"])
    assert (result.check("evaluation").verdict, result.findings) == ("unknown", []), output
