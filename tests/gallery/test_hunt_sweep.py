"""Hunts every row of the gallery. Choose rows with -k, as in `pytest -m sweep tests/gallery -k key-order`."""

import pytest
from distlab.hunt.hunting import HuntOptions, hunt
from distlab.lab.options import RunOptions
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.model.document import document_of
from support.gallery import ROWS, load_row
from support.tries import NEEDS_A_FAULT, NEEDS_HARSH

pytestmark = pytest.mark.sweep

WITHIN_REACH = [row for row in ROWS if row not in NEEDS_HARSH | NEEDS_A_FAULT]


def without_hints(scenario):
    """Its jobs, shared folders and checks, with the two settings that only make it quicker."""
    document = document_of(scenario)
    kept = {key: document[key] for key in ("project", "jobs", "checks", "warm", "hang_after") if key in document}
    return load_scenario({**kept, "cluster": {"shared": scenario.cluster.shared, "pods": scenario.cluster.pods}})


@pytest.mark.parametrize("row", WITHIN_REACH)
def test_broken_form_is_found_and_fails_every_time(row, shared_lab, tmp_path):
    broken = load_row(row, "broken")
    options = HuntOptions(out=tmp_path / "hunt", runtime="namespaces", stops_at_first=True)
    outcome, folder = hunt(shared_lab, without_hints(broken), options)
    found = [each for each in outcome.failures if each.is_settled and each.cause.kind in broken.expect]
    assert found, (folder / "hunt.json").read_text()
    print(f"{row}: {found[0].cause.kind} on {found[0].trial}, in {outcome.runs} runs and {outcome.seconds:.0f} s")
    for number in range(3):
        result = shared_lab.run(
            load_scenario(found[0].file), RunOptions(runtime="namespaces", out=tmp_path / f"run{number}")
        )
        assert result.verdict == "fail"
        assert found[0].cause.kind in [each.kind for each in result.findings]


@pytest.mark.parametrize("row", ROWS)
def test_fixed_form_is_clean(row, shared_lab, tmp_path):
    options = HuntOptions(budget_s=30, out=tmp_path / "hunt", runtime="namespaces")
    outcome, folder = hunt(shared_lab, without_hints(load_row(row, "fixed")), options)
    print(f"{row}: {outcome.verdict}, {len(outcome.covered)} trials covered in {outcome.seconds:.0f} s")
    assert (outcome.verdict, outcome.failures) == ("pass", []), (folder / "hunt.json").read_text()
    assert not list((folder / "repro").iterdir())
