"""`expect` holds a row to its kinds. This also holds its finding to the cause, and CI runs the cheap rows."""

import re

import pytest
from distlab.report.verdict import verdict_text
from support.gallery import GALLERY, ROWS, load_row

POINTS_AT = {
    "one-writer-per-node": r"rank 1 \(node1, local rank 0\) wrote out/model.pt at broken.py",
    "everyone-prunes": r"ranks 0, 1 each \w+ out/epoch-0/model.pt at broken.py",
    "timestamp-per-rank": r"logging to runs/.* from rank 1 .* but rank 0's is",
    "shared-cache-race": r"ranks 0, 1 each wrote cache/tokens.pt at broken.py",
    "stale-exists": r"rank 0 waits in broadcast at broken.py.*rank 1 waits in all_reduce",
    "gather-through-files": r"wanted parts/1.json at broken.py.* only on node1",
    "rank-zero-metric": r"accuracy.* but a single process's is 0.636",
    "mean-of-means": r"matches a mean of means",
    "sum-for-mean": r"matches the sum",
    "key-order": r"mix of keys, with box_loss from rank 1",
    "non-decomposable-metric": r"correlation.* but a single process's is",
    "two-jobs-one-port": r"could not bind port 29500.* of the job long holds it",
    "free-port-race": r"had found it free at broken.py",
    "each-picks-a-port": r"wait for each other in different places",
    "hostname-is-loopback": r"127\.0\.1\.1",
    "hostname-not-resolvable": r"could not resolve node0",
    "wrong-network-name": r"first interface, which reaches no peer",
    "only-master-port-open": r"the firewall dropped it",
    "time-wait-probe": r"at broken.py.* TIME_WAIT",
    "collective-on-rank-zero": r"rank 0 waits in broadcast\w* at broken.py",
    "uneven-batches": r"rank 0 waits in backward.*rank 1 waits in barrier",
    "early-stop-on-one-rank": r"rank 1 .* exited with 0 while rank 0 still needed it",
    "hang-hides-crash": r"rank 1 .* is handling ZeroDivisionError",
    "slurm-everyone-is-zero": r"rank 1 .* appended to out/log.txt at broken.py",
    "node-rank-unset": r"on node0 and node1, joined as rank 0",
    "rank-zero-elsewhere": r"wanted out/score.txt at publish.py.* only on node1",
    "stale-store-after-restart": r"the address of rank 0 .* before the restart",
    "tune-local-storage": r"on node1.*(cluster storage|results)",
    "tune-node-loss": r"the fault `kill` on node1",
    "dht-on-loopback": r"listens only on 127\.0\.0\.1",
    "both-behind-nat": r"the nat dropped it",
    "clock-skew": r"local time must be within 3 seconds",
    "aim-run-per-rank": r"rank 1 .* tracking/\.aim/.* at broken.py",
    "aim-repo-lock": r"Timeout at broken.py.*softlock",
}
# These import a large library, or start torch cold.
COSTLY = {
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
    lines = (GALLERY.parents[1] / "docs" / "gallery.md").read_text().splitlines()
    for row in ROWS:
        broken, fixed = load_row(row, "broken"), load_row(row, "fixed")
        assert broken.expect and fixed.expect is None and not fixed.accept
        assert fixed.checks == broken.checks
        (line,) = [line for line in lines if f"(../scenarios/gallery/{row})" in line]
        assert all(f"`{kind}`" in line for kind in broken.expect), line
