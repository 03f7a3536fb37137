"""The disks and conditions that an audit tries, on jobs that need no torch."""

import shutil

import pytest
from distlab import open_run
from support.needs import require

LOCAL_ZERO_SAVES = """
barrier()
if LOCAL_RANK == 0:
    write("out/model.pt", f"from {RANK}")
barrier()
"""
READS_RANK_ZEROS_FILE = """
if RANK == 0:
    write("out/vocab.txt")
barrier()
open("out/vocab.txt").read()
barrier()
"""


@pytest.fixture(autouse=True)
def _skews_clocks():
    require("libfaketime")


def tried(run):
    return {each.run: each.verdict for each in run.result.audit.clusters}


def test_a_correct_job_passes_on_every_cluster(project_on_each_runtime):
    body = "barrier()\nif RANK == 0: write('out/model.pt')\nbarrier()"
    run = project_on_each_runtime.job(body, audit=True).assert_clean()
    others = ["shared-disk", "shared-disk-slow-disk", "shuffled-ranks-late-node-clock-skew"]
    assert tried(run) == dict.fromkeys([None, *others], "pass")
    assert list(open_run(run.folder.path).variants) == others


def test_a_conflict_names_the_shared_disk_that_it_needs(project):
    run = project.job(LOCAL_ZERO_SAVES, audit=True)
    finding = run.only("write-conflict", [0, 1])
    assert finding.needs.startswith("a shared disk: --condition shared-disk.") and finding.runs == ["shared-disk"]
    assert len(run.result.findings) == 1 and tried(run)[None] == "pass"
    assert run.result.notes == [], "the note that asked for this test is answered"


@pytest.mark.parametrize("told", [{"shared": ["data"]}, {"audit.disks": False}], ids=["shared", "none"])
def test_disks_that_the_user_has_described_are_not_questioned(project, told):
    run = project.job(LOCAL_ZERO_SAVES, audit=True, **told).assert_passed()
    assert not any("shared-disk" in (name or "") for name in tried(run))


@pytest.mark.needs("fuse")
def test_a_failure_on_private_disks_says_so_and_the_rest_is_tried_on_a_shared_one(project):
    run = project.job(READS_RANK_ZEROS_FILE, audit=True)
    assert run.only("missing-on-node", [1]).needs.startswith("private disks")
    assert tried(run) == {
        None: "fail",
        "shared-disk": "pass",
        "shared-disk-slow-disk": "pass",
        "nfs": "pass",
        "shared-disk-shuffled-ranks-late-node-clock-skew": "pass",
    }


def test_a_job_that_fails_anywhere_is_tried_no_further(project):
    run = project.job("barrier()\nassert RANK == 0\nbarrier()", audit=True)
    assert run.only("rank-failed", [1]).needs is None
    assert tried(run) == {None: "fail", "shared-disk": "fail"}
    assert "other clusters" in [each.name for each in run.result.not_checked]


def test_a_read_that_was_lucky_is_put_to_the_test(project):
    body = """
    barrier()
    if RANK == 0:
        write("out/vocab.txt")
    time.sleep(1.5)
    if RANK == 1:
        open("out/vocab.txt").read()
    barrier()
    """
    run = project.job(body, audit=True, shared=["out"])
    race = next(each for each in run.result.findings if each.kind == "read-race")
    assert "--condition 'slow-disk" in race.needs and "shared-disk" not in race.needs


def test_the_one_condition_that_matters_is_named(project):
    body = """
    if RANK == 0:
        with socket.create_server(("", 29401)) as server:
            server.settimeout(2)
            server.accept()
    else:
        dial(MASTER, 29401, patience=2)
    barrier()
    """
    run = project.job(body, audit=True)
    assert run.verdict == "fail" and tried(run)[None] == "pass"
    assert run.result.findings[0].needs.endswith("--condition 'late-node: {seconds: 3}'")


def test_clusters_can_be_left_alone(project):
    run = project.job(LOCAL_ZERO_SAVES, audit={"clusters": False}).assert_passed()
    assert tried(run) == {None: "pass"} and [note.kind for note in run.result.notes] == ["private-disks"]


def test_accept_and_expect_cover_every_cluster(project):
    run = project.job(LOCAL_ZERO_SAVES, audit=True, accept=["write-conflict"]).assert_passed()
    assert [note.kind for note in run.result.notes] == ["write-conflict"]
    assert project.job(LOCAL_ZERO_SAVES, audit=True, expect=["write-conflict"]).verdict == "pass"


def test_the_stored_audit_is_judged_again_as_a_whole(project):
    run = project.job(LOCAL_ZERO_SAVES, audit=True)
    (finding,) = run.result.findings
    assert (
        finding.runs == ["shared-disk"] and "open(" in finding.code.lines[finding.code.line - finding.code.first_line]
    )
    assert [call.source.partition(":")[0] for call in finding.calls] == ["job.py", "peers.py"]
    assert open_run(run.folder.path).judge() == run.result
    shutil.rmtree(run.folder.variants)
    again = open_run(run.folder.path).judge()
    assert (again.verdict, again.check("run").reason_codes) == ("unknown", ["variant-missing"])


def test_the_rank_that_happens_to_make_a_folder_is_no_writer(project):
    body = "if RANK == 1: os.makedirs('out/logs')\nbarrier()\nif RANK == 0: write('out/logs/a')\nbarrier()"
    clusters = project.job(body, audit=True, shared=["out"]).assert_passed().result.audit.clusters
    assert [each.cluster for each in clusters if "slow" in each.cluster] == ["with a slow disk for rank 0"]
