"""Jobs that do not go on as they should after a kill."""

import pytest
from distlab import open_run
from distlab.protocol.events import FileRead
from support.resuming import BY_EPOCH, BY_STEP, UNSEEDED, resuming_job

sweep = pytest.mark.sweep
NO_OPTIMIZER = {'optimizer.load_state_dict(state["optimizer"])': "pass"}
EPOCH_AGAIN = {'state["epoch"] + 1': 'state["epoch"]'}
NO_SHUFFLING = {"split_loader(rows())": "DataLoader(rows(32, RANK), 8)"}
DATA_AGAIN = {"done, 20)": "20 - done)"}
AVERAGE = {
    "done = 0": "done, shadow = 0, {name: each.clone() for name, each in plain.state_dict().items()}",
    "    done += 1": "    done += 1\n    for name, each in plain.state_dict().items(): shadow[name].lerp_(each, 0.01)",
}
NUMBERED = {
    'os.path.exists("out/last.pt")': '(saved := [each for each in os.listdir("out") if each.endswith(".pt")])',
    'load("out/last.pt")': 'load("out/" + max(saved))',
    '"done": done})': '"done": done}, f"out/step-{done}.pt")',
}
MISMATCHES = {
    "optimizer": (BY_STEP, NO_OPTIMIZER | UNSEEDED, ["optimizer"], "SGD's state (momentum_buffer) is empty"),
    "scheduler": (
        BY_EPOCH,
        {'scheduler.load_state_dict(state["scheduler"])': "pass"},
        ["learning-rate"],
        "the learning rate at step 9 is 0.01 instead of 0.001",
    ),
    "data": (BY_STEP, DATA_AGAIN | UNSEEDED, ["data"], "trains again on its first batches"),
    "loaded-on-rank-0": (
        BY_STEP,
        {"    plain.load_state": "    if RANK == 0: plain.load_state"},
        ["weights"],
        "on rank 1, the weights are not restored",
    ),
    "wrong-keys": (
        BY_STEP,
        {'state["model"])': 'state["model"], strict=False)', '"model": plain': '"model": model'} | UNSEEDED,
        ["weights"],
        "the weights are not restored",
    ),
    "epoch-again": (BY_EPOCH, EPOCH_AGAIN, ["data"], "trains again on its first batches"),
    "unshuffled-epoch-again": (BY_EPOCH, EPOCH_AGAIN | NO_SHUFFLING | UNSEEDED, ["data"], "it repeats an epoch"),
    "epoch-skipped": (BY_EPOCH, {'"] + 1': '"] + 2'}, ["data"], "skips the batches of steps 5 to 8"),
    "nothing-left": (BY_STEP, {"done, 20)": "done, 0 if done else 20)"}, ["data"], "it ends without another step"),
    "sorted-as-text": (BY_STEP, NUMBERED, ["weights"], "out/step-5.pt, which sorts after the newer out/step-10.pt"),
    "step-again": (BY_STEP, {'"done": done': '"done": done - 1'}, ["data"], "again on the batch of step 5"),
    "counted-from-the-restart": (
        BY_EPOCH,
        {'{"epoch": epoch}': '{"epoch": epoch - first}'},
        ["data"],
        "killed a second time",
    ),
    "skips-in-a-new-order": (
        BY_STEP,
        {"split_loader(rows(128), 16 // WORLD)": "DataLoader(Subset(rows(512), range(RANK, 512, 2)), 32, shuffle=True)"}
        | UNSEEDED,
        ["data"],
        "samples already used in this epoch",
    ),
    "no-loader": (
        BY_STEP,
        {
            "itertools.islice(batches(loader, 3), done, 20)": "(rows(9999)[torch.randint(9999, (8,))]"
            " for _ in range(done, 20))"
        }
        | {"manual_seed(0)": "manual_seed(RANK)"},
        ["data"],
        "trains again on its first batches",
    ),
    "buffers": (
        BY_STEP,
        {"net()": "net(nn.BatchNorm1d(16))", "plain.state_dict()": "dict(plain.named_parameters())"}
        | {'state["model"])': 'state["model"], strict=False)'},
        ["weights"],
        "the buffer 1.running_mean",
    ),
    "moving-average": (BY_STEP, AVERAGE, ["weights"], "moving average"),
    "loss-scale": (
        BY_STEP,
        {
            "done = 0": "done, scaler = 0, torch.amp.GradScaler('cpu', 4.0, growth_interval=2)",
            "step(model, optimizer, x, y)": "optimizer.zero_grad()"
            "; scaler.scale(F.cross_entropy(model(x), y)).backward()"
            "; scaler.step(optimizer); scaler.update()",
        },
        ["optimizer"],
        "the loss scale is 4 instead of 16",
    ),
}
QUICK = ("optimizer", "scheduler", "data", "loaded-on-rank-0", "nothing-left", "sorted-as-text")


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=[sweep] * (bug not in QUICK)) for bug in MISMATCHES])
def test_what_is_not_restored_is_named(project, bug):
    body, changes, what, words = MISMATCHES[bug]
    run = resuming_job(project, body, changes)
    finding = run.only("resume-mismatch")
    assert finding.what == what and words in finding.message, repr(run)
    assert finding.source == project.line_of("torch.load") and finding.runs
    assert any(row.differs for row in run.result.check("resume").side_by_side[-1].rows)


EVERY_EPOCH = {"StepLR(optimizer, 2)": "CosineAnnealingLR(optimizer, 8)"}
NO_SCHEDULER = {'scheduler.load_state_dict(state["scheduler"])': "pass"}


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (NO_OPTIMIZER, "the schedule goes on, but from the initial rate"),
        (NO_OPTIMIZER | NO_SCHEDULER, "restore those as well as the scheduler's state"),
        pytest.param(NO_SCHEDULER, "save the scheduler's `state_dict()`", marks=sweep),
    ],
    ids=["optimizer", "both", "scheduler"],
)
def test_the_advice_on_a_wrong_rate_names_what_was_not_restored(project, changes, advice):
    finding = resuming_job(project, BY_EPOCH, EVERY_EPOCH | changes).only("resume-mismatch")
    assert "learning-rate" in finding.what and advice in finding.fix


def test_a_job_that_looks_under_another_name_is_not_resumed(project):
    run = resuming_job(project, BY_STEP, {'exists("out/last.pt")': 'exists("out/latest.pt")'} | UNSEEDED, None)
    finding = run.only("not-resumed")
    assert (finding.path, finding.source) == ("out/last.pt", project.line_of("latest.pt"))
    assert "lost 10 steps" in finding.message


@sweep
def test_a_job_that_never_looks_is_not_resumed_only_if_the_check_was_asked_for(project):
    never = {'os.path.exists("out/last.pt")': "False"}
    assert "never looked" in resuming_job(project, BY_STEP, never).only("not-resumed").message
    audit = resuming_job(project, BY_STEP, never, None).assert_passed().result
    assert any(each.name == "resume" and "--resume-command" in each.reason for each in audit.not_checked)


@sweep
def test_a_restart_that_fails_gets_the_finding_of_a_run(project):
    finding = resuming_job(project, BY_STEP, {'"model": plain': '"model": model'}).only("rank-failed")
    assert finding.source == project.line_of("plain.load_state_dict") and finding.runs == ["resume-restart"]


def test_a_checkpoint_that_one_node_has_is_missing_on_the_other(project):
    finding = resuming_job(project, BY_STEP, shared=[]).only("missing-on-node", [1])
    assert finding.path == "out/last.pt" and "--shared out" in finding.fix


DECOYS = """import glob, importlib.metadata
list(importlib.metadata.distributions(path=["."]))
os.makedirs("out/pictures", exist_ok=True)
os.listdir(".")
done = 0"""
SEARCHES = {"glob": 'glob.glob("out/ckpt/*.pt")', "folder": 'os.path.isdir("out/ckpt")'}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_missing_checkpoint_is_placed_at_the_line_that_looked_for_it(project, search):
    changes = {
        "done = 0": DECOYS,
        'os.path.exists("out/last.pt")': search,
        "out/last.pt": "out/ckpt/last.pt",
        "for x, y in": 'glob.glob("out/ckpt/*.png")\nfor x, y in',
        # With as many steps on each rank the job finishes, so that only the comparison shows the miss.
        "done, 20)": "done, done + 12)",
    }
    run = resuming_job(project, BY_STEP, changes, shared=[])
    finding = run.only("missing-on-node", [1])
    assert finding.source == project.line_of(search)
    assert f"while rank 0 resumed from it at {project.line_of('torch.load')}" in finding.message
    history = open_run(run.folder.path).variants["resume-restart"].history
    listings = [each for each in history.of(FileRead) if each.how == "list" and each.path == history.run.project]
    assert {history.source(each.stack) for each in listings} == {project.line_of('os.listdir(".")')}


IN_PLACE = {'path + ".part")\n    os.replace(path + ".part", path)': "path)"}
TEARS = {
    "in-place": (IN_PLACE, "failed when it was started again"),
    "old-one-removed-first": (
        {"    torch.save(": "    if os.path.exists(path): os.remove(path)\n    torch.save("},
        "lost the intact checkpoint of step 5",
    ),
    "error-swallowed": (
        IN_PLACE | {'os.path.exists("out/last.pt")': '__import__("zipfile").is_zipfile("out/last.pt")'},
        "started over",
    ),
    "two-files": (
        {
            'state["optimizer"]': 'torch.load("out/optimizer.pt")',
            '"done": done})': '"done": done}); save(optimizer.state_dict(), "out/optimizer.pt")',
        },
        "a mixture of two checkpoints",
    ),
    "pointer-in-place": (
        {
            'exists("out/last.pt")': 'exists("out/latest")',
            'load("out/last.pt")': 'load(open("out/latest").read())',
            '"done": done})': '"done": done}, f"out/{done}.pt"); write("out/latest", f"out/{done}.pt")',
        },
        "out/latest half written",
    ),
}


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=[sweep] * (bug != "in-place")) for bug in TEARS])
def test_a_kill_within_a_save_tears_the_checkpoint(project, bug):
    changes, words = TEARS[bug]
    run = resuming_job(project, BY_STEP, changes)
    assert words in run.only("torn-checkpoint", [0]).message, repr(run)


def test_a_mismatch_says_that_it_kept_saves_from_being_torn(project):
    run = resuming_job(project, BY_STEP, IN_PLACE | NO_OPTIMIZER)
    assert run.kinds == ["resume-mismatch"]
    reasons = {each.name: each.reason for each in run.result.not_checked}
    assert reasons["resume after a kill during a save"].endswith("fix that first, or accept it")


def test_an_accepted_mismatch_hides_no_torn_checkpoint(project):
    run = resuming_job(project, BY_STEP, IN_PLACE | NO_OPTIMIZER, accept=["resume-mismatch"])
    assert "failed when it was started again" in run.only("torn-checkpoint", [0]).message
    assert not any("resume" in each.name for each in run.result.not_checked)


def test_an_accepted_mismatch_is_not_taken_for_a_torn_checkpoint(project):
    run = resuming_job(project, BY_STEP, NO_OPTIMIZER, accept=["resume-mismatch"]).assert_passed()
    assert "started again after a kill at 1 point during a save" in run.result.check("resume").summary


@sweep
def test_a_place_counted_in_batches_is_wrong_on_fewer_nodes(project):
    changes = {"rows(128), 16 // WORLD": "rows(512), 16"}
    finding = resuming_job(project, BY_STEP, changes, {"nodes": 1}).only("resume-mismatch")
    assert finding.what == ["data"] and "moved to 1 node" in finding.message


@sweep
def test_a_job_that_saves_nothing_when_warned_starts_over(project):
    finding = resuming_job(project, BY_STEP, {"done % 5 == 0": "False"}, {"signal": "USR1"}).only("not-resumed")
    assert "SIGUSR1" in finding.message


def test_steps_that_are_taken_for_batches_show_in_a_job_that_is_stopped_within_its_pass(project):
    changes = {
        "rows(128)": "rows(4096)",
        "for x, y in itertools.islice(batches(loader, 3), done, 20):": "pairs = itertools.islice(loader, done, None)\n"
        "for *_, (x, y) in zip(pairs, pairs, pairs):",
        "done % 5": "done % 7",
    }
    finding = resuming_job(project, BY_STEP, changes, until_step=20).only("resume-mismatch")
    assert "samples already used in this epoch" in finding.message


@sweep
def test_a_number_in_the_command_that_resumes_hides_no_schedule(project):
    changes = {'scheduler.load_state_dict(state["scheduler"])': "pass"}
    run = resuming_job(project, BY_EPOCH, changes, {"command": "python job.py --resume 1"})
    assert run.only("resume-mismatch").what == ["learning-rate"]
