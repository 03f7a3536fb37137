"""Audits every row of the gallery, given none of its checks. Choose rows with -k."""

import pytest
from distlab.lab.options import RunOptions
from distlab.report.verdict import verdict_text
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.model.document import document_of
from support.gallery import ROWS, load_row
from support.tries import NEEDS_A_FAULT, NEEDS_HARSH

pytestmark = pytest.mark.sweep

# Only the user can say that these are wrong: they append to one file, or publish a value that comes from no model.
NEEDS_ITS_CHECK = {
    "aim-run-per-rank",
    "key-order",
    "mean-of-means",
    "non-decomposable-metric",
    "rank-zero-metric",
    "slurm-everyone-is-zero",
    "sum-for-mean",
    "timestamp-per-rank",
}
WITHIN_REACH = [row for row in ROWS if row not in NEEDS_HARSH | NEEDS_A_FAULT | NEEDS_ITS_CHECK]


def audit(lab, scenario, out):
    """Its jobs and shared folders, with the two settings that only make it quicker."""
    document = document_of(scenario)
    kept = {key: document[key] for key in ("project", "jobs", "warm", "hang_after") if key in document}
    bare = {
        "warm": True,
        **kept,
        "cluster": {"shared": scenario.cluster.shared, "pods": scenario.cluster.pods},
        "audit": True,
    }
    return lab.run(load_scenario(bare), RunOptions(runtime="namespaces", out=out))


@pytest.mark.parametrize("row", WITHIN_REACH)
def test_broken_form_is_found(row, shared_lab, tmp_path):
    broken = load_row(row, "broken")
    result = audit(shared_lab, broken, tmp_path / "audit")
    assert {each.kind for each in result.findings} & set(broken.expect), verdict_text(result)


@pytest.mark.parametrize("row", ROWS)
def test_fixed_form_is_clean(row, shared_lab, tmp_path):
    result = audit(shared_lab, load_row(row, "fixed"), tmp_path / "audit")
    assert result.verdict == "pass", verdict_text(result)
