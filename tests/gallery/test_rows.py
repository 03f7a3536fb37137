"""`expect` holds a row to its kinds. This also holds its finding to the cause, and CI runs the cheap rows."""

import re

import pytest
from distlab.report.verdict import verdict_text
from support.gallery import GALLERY, POINTS_AT, ROWS, load_row

# These import a large library, start torch cold, or wait long. `make test` judges their stored histories.
COSTLY = {
    "aim-repo-lock",
    "bare-peer-name",
    "rank-counts-pods",
    "each-picks-a-port",
    "only-master-port-open",
    "stale-exists",
    "stale-store-after-restart",
    "wrong-network-name",
    "aim-run-per-rank",
    "both-behind-nat",
    "clock-skew",
    "collective-on-rank-zero",
    "dht-on-loopback",
    "hostname-not-resolvable",
    "timestamp-per-rank",
    "tune-local-storage",
    "tune-node-loss",
}


@pytest.mark.parametrize("row", [pytest.param(row, marks=[pytest.mark.sweep] * (row in COSTLY)) for row in ROWS])
def test_broken_form_is_caught_and_fixed_form_passes(row, project):
    broken = project.run(GALLERY / row / "broken.scenario.yaml")
    assert (broken.verdict, broken.kinds) == ("pass", sorted(broken.result.expected)), repr(broken)
    assert re.search(POINTS_AT[row], verdict_text(broken.result)), repr(broken)
    project.run(GALLERY / row / "fixed.scenario.yaml").assert_passed()


def test_every_row_has_both_forms_and_a_line_in_the_docs():
    assert sorted(POINTS_AT) == ROWS
    lines = (GALLERY.parents[1] / "docs/reference/gallery.md").read_text().splitlines()
    for row in ROWS:
        broken, fixed = load_row(row, "broken"), load_row(row, "fixed")
        assert broken.expect and fixed.expect is None and not fixed.accept
        assert fixed.checks == broken.checks
        (line,) = [line for line in lines if f"(../../scenarios/gallery/{row})" in line]
        assert all(f"`{kind}`" in line for kind in broken.expect), line


def test_worlds_of_one_that_do_not_overlap_in_time_are_no_restart(project):
    run = project.run(GALLERY / "node-rank-unset/broken.scenario.yaml", condition="late-node: {seconds: 3}")
    assert re.search(POINTS_AT["node-rank-unset"], verdict_text(run.result)) and not run.result.notes, repr(run)
