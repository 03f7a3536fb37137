"""An audit of a job that trains, saves and evaluates, from the three experiments to the report."""

import pytest
from distlab import open_run
from distlab.report.scorecard import describe_cluster
from support.gallery import GALLERY
from support.reports import evaluate
from support.resuming import BY_EPOCH, changed
from support.training import training_job

EVALUATES = """
with torch.no_grad():
    x, y = (each[RANK::WORLD] for each in rows(33, seed=2).tensors)
    total = F.cross_entropy(plain.eval()(x), y, reduction="sum")
dist.all_reduce(total)
if RANK == 0:
    print(f"val loss {total / 33:.4f}")
"""
LOOK = """
    const all = selector => [...document.querySelectorAll(selector)];
    return {
        differing: all("#compared tr.differs td:first-child").map(each => each.innerText),
        links: all("#compared a, #clusters a").map(each => each.getAttribute("href")),
    };
"""
EXPERIMENTS = ("resume", "gradients", "evaluation")


def test_a_job_that_needs_a_shared_disk_to_resume_is_told_so(project):
    run = training_job(project, BY_EPOCH + EVALUATES, audit=True, hang_after=3)
    finding = run.only("missing-on-node", [1])
    assert finding.confirmed and finding.needs.startswith("private disks") and finding.path == "out/last.pt"
    assert [run.result.check(each).verdict for each in EXPERIMENTS] == ["fail", "pass", "pass"]
    assert open_run(run.folder.path).judge() == run.result
    written = run.folder.audit_file.read_text()
    assert "val loss" in written and "out/last.pt" in written


BESIDE_THE_PROJECT = {
    'if os.path.exists("out/last.pt")': 'if os.path.exists("../outputs/one/done.json")',
    'save(state | {"epoch": epoch})': 'save(state | {"epoch": epoch}); write("../outputs/one/done.json")',
    "out/last.pt": "../outputs/one/last.pt",
}


def test_checkpoints_beside_the_project_are_tried_on_both_disks(project):
    body = changed(BY_EPOCH, BESIDE_THE_PROJECT | {'optimizer.load_state_dict(state["optimizer"])': "pass"})
    # With as many steps on each rank the job finishes, so that only the comparison shows the miss.
    body = changed(body, {"range(first, 4)": "range(first, first + 3)"})
    run = training_job(project, body, audit=True, skip=["gradients", "evaluation"], hang_after=3)
    missing, mismatch = run.result.findings
    assert (missing.kind, missing.source) == ("missing-on-node", project.line_of("done.json"))
    assert "../outputs/one/done.json" in missing.message and "--shared ../outputs " in missing.fix
    assert missing.needs.startswith("private disks")
    assert (mismatch.kind, mismatch.needs) == ("resume-mismatch", None) and "weights" not in mismatch.what
    assert run.result.audit.clusters[1].cluster == "with a shared disk (the project and ../outputs)"
    (untorn,) = [each.reason for each in run.result.not_checked if each.name == "resume after a kill during a save"]
    assert "resume-mismatch" in untorn


def test_a_job_that_refuses_a_folder_that_the_audit_shared_is_not_blamed(project):
    body = changed(BY_EPOCH, {"first = 0": 'first = 0\nif RANK == 0: os.mkdir("../outputs")', "out/": "../outputs/"})
    run = training_job(project, body, audit=True, skip=["gradients", "evaluation", "resume"]).assert_passed()
    assert any("../outputs was there from the start" in each.reason for each in run.result.not_checked)


def test_a_crash_on_loading_is_not_blamed_on_the_shared_disk(project):
    changes = {
        "first = 0": "import colorsys, glob\nfirst = 0",
        'os.path.exists("out/last.pt")': 'glob.glob("out/*.pt")',
        'torch.load("out/last.pt")': 'torch.load("out/last.pt")["absent"]',
    }
    run = training_job(project, changed(BY_EPOCH, changes), audit=True, skip=["gradients", "evaluation"], hang_after=3)
    missing, crash = run.result.findings
    assert (missing.kind, missing.source) == ("missing-on-node", project.line_of("glob.glob"))
    assert missing.message.endswith(f"while rank 0 opened it at {project.line_of('torch.load')} and took no step")
    assert (crash.kind, crash.needs) == ("rank-failed", None)

    clusters = {each.run: describe_cluster(each) for each in run.result.audit.clusters}
    assert clusters["shared-disk"] == "with a shared disk; failed: resume"
    assert clusters["shared-disk-slow-disk"] == "with a shared disk, a slow disk for rank 0; not run: resume"


HANDS_IT_ON = {
    """if os.path.exists("out/last.pt"):
    state = torch.load("out/last.pt")
""": """saved = [torch.load("out/last.pt") if RANK == 0 and os.path.exists("out/last.pt") else None]
dist.broadcast_object_list(saved)
if state := saved[0]:
"""
}
REFUSES_ONE = {"first = 0\n": "first = 0\nif RANK == 1 and os.path.exists('out/last.pt'): raise SystemExit('in use')\n"}


def test_resuming_is_not_tried_on_a_shared_disk_if_no_other_node_looks_at_the_checkpoint(project):
    body = changed(BY_EPOCH, HANDS_IT_ON)
    run = training_job(project, body, audit=True, skip=["gradients", "evaluation"]).assert_passed()
    assert run.result.check("resume").verdict == "pass"
    assert not open_run(run.folder.path).variants["shared-disk"].variants


@pytest.mark.sweep
def test_resuming_is_tried_on_a_shared_disk_if_another_node_would_find_the_checkpoint(project):
    run = training_job(project, changed(BY_EPOCH, HANDS_IT_ON | REFUSES_ONE), audit=True, skip=["gradients"])
    assert run.only("rank-failed").needs.startswith("a shared disk")


@pytest.mark.parametrize("is_confirmed", [pytest.param(True, marks=pytest.mark.sweep), False])
def test_each_experiment_shows_its_own_fault_side_by_side(project, is_confirmed):
    faults = {
        '    optimizer.load_state_dict(state["optimizer"])\n': "",
        "model = DDP(plain)": "model = DDP(plain)\nplain[0].bias.register_hook(lambda gradient: gradient * WORLD)",
        "dist.all_reduce(total)": "total *= WORLD",
    }
    options = {"audit": {"clusters": False}} if is_confirmed else {"check": EXPERIMENTS}
    run = training_job(project, changed(BY_EPOCH + EVALUATES, faults), shared=["out"], **options)
    assert run.kinds == ["gradient-mismatch", "metric-mismatch", "resume-mismatch"], repr(run)
    assert {bool(each.confirmed) for each in run.result.findings} == {is_confirmed}

    seen = evaluate(run.folder.report_file, LOOK)
    assert all(any(label in row for row in seen["differing"]) for label in ("optimizer state", "0.bias", "val loss"))
    assert len(seen["links"]) >= 5 and all((run.folder.path / link).is_file() for link in seen["links"])


def test_one_process_is_shown_more_gpus_if_the_script_demands_them(project):
    body = f"if torch.cuda.device_count() < 2: raise SystemExit(0)\n{BY_EPOCH}{EVALUATES}"
    options = {"nodes": 1, "ranks_per_node": 2, "gpus": "simulated", "check": ["gradients", "evaluation"]}
    run = training_job(project, body, **options).assert_passed()
    assert "val loss is the same on one rank as on 2" in run.result.check("evaluation").summary


def test_a_restart_that_fails_before_it_opens_a_checkpoint_has_not_survived(project):
    changes = {"audit": {"clusters": False}, "checks": {"gradients": False}}
    run = project.run(GALLERY / "half-saved-checkpoint/broken.scenario.yaml", set=changes)
    assert run.kinds == ["torn-checkpoint"], repr(run)
