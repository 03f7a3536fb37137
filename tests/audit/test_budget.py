"""An audit keeps to its budget, and says what that left out."""

from distlab import open_run
from distlab.lab.audit import run as audit_run
from support.training import training_job

NO_EXPERIMENTS = ["resume", "gradients", "evaluation"]


def test_what_the_budget_leaves_out_is_listed(project):
    run = project.job("barrier()\nwrite(f'out/{RANK}')", audit={"budget": 0.01}).assert_passed()
    left_out = [each.name for each in run.result.not_checked if "raise --budget" in each.reason]
    assert "a shared disk" in left_out and any("late-node" in name for name in left_out)
    assert not run.folder.variants.exists() or not any(run.folder.variants.iterdir())


def test_a_check_that_was_asked_for_is_unknown_without_its_runs(project):
    metric = {"published": {"output": r"sum (\d+)"}, "equals": "single_process"}
    options = {"audit": {"budget": 0.01}, "checks.metrics": [metric]}
    run = project.job("barrier()\nif RANK == 0: print('sum 3')", **options)
    assert "the budget ran out" in run.unknown()
    assert open_run(run.folder.path).judge() == run.result


def test_a_run_that_the_budget_cuts_short_is_no_failure(project):
    body = "barrier()\nif NODE != f'node{RANK}': time.sleep(600)\nbarrier()"
    run = project.job(body, audit={"budget": 10}).assert_passed()
    assert any("shuffled-ranks" in each.name and "budget" in each.reason for each in run.result.not_checked)


def test_a_job_that_never_ends_and_cannot_be_shortened_is_unknown(project, monkeypatch):
    monkeypatch.setattr(audit_run, "_SHORTEST_FIRST_RUN_S", 2)
    assert "stop it early with --until" in project.job("barrier()\ntime.sleep(600)", audit={"budget": 1}).unknown()


def test_a_long_job_is_stopped_once_it_has_shown_what_it_does(project):
    body = """
    model, loader = DDP(net()), split_loader(rows())
    optimizer = sgd(model)
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        fit(model, loader, optimizer)
        evaluate(model, split_loader(rows(16, seed=2)))
        if RANK == 0:
            torch.save(model.state_dict(), "model.pt")
    """
    run = training_job(project, body, audit={"budget": 120, "clusters": False}, skip=NO_EXPERIMENTS).assert_passed()
    assert open_run(run.folder.path).scenario.until.step == 16
    assert "trained 16 steps" in run.result.check("data").summary
    assert any(note.kind == "shortened" and "step 16" in note.message for note in run.result.notes)
    assert "step: 16" in run.folder.audit_file.read_text()
