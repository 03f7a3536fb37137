"""Jobs that resume rightly, each in its own way."""

import pytest
from distlab import open_run
from support.resuming import BY_EPOCH, BY_STEP, UNSEEDED, resumes, resuming_job
from support.training import training_job

sweep = pytest.mark.sweep
EVERYTHING = "with the same weights, optimizer state, learning rate and samples"
OWN_SHUFFLE = {"split_loader(rows())": "DataLoader(rows(32, RANK), 8, shuffle=True)"}


def test_a_pass_says_what_was_compared_and_holds_when_judged_again(project):
    run = resuming_job(project, BY_STEP, UNSEEDED).assert_passed()
    assert run.result.check("resume").summary == (
        f"killed after step 10, 2 ranks resumed from step 5 {EVERYTHING}, and lost 5 steps; "
        "it resumed a second time too; it survived a kill at 1 point during a save"
    )
    assert open_run(run.folder.path).judge().check("resume") == run.result.check("resume")


STYLES = {
    "dropout": (BY_EPOCH, {"net()": "net(nn.Dropout(), nn.BatchNorm1d(16))"}, "random-state"),
    "seeded-shuffle": (BY_EPOCH, OWN_SHUFFLE, "random-state"),
    "unseeded-shuffle": (BY_EPOCH, OWN_SHUFFLE | UNSEEDED, "random-state"),
    "permutation-by-hand": (
        BY_EPOCH,
        {"for x, y in loader:": "for x, y in (rows(32, RANK)[part] for part in torch.randperm(32).split(8)):"},
        "random-state",
    ),
    "augmented-in-workers": (BY_STEP, {"rows(128), 16 // WORLD": "Augmented(rows(128)), 8, num_workers=1"}, None),
    "next-epoch": (BY_STEP, {'= state["done"]': '= -(-state["done"] // 8) * 8'}, "resume-position"),
    "plateau": (
        BY_EPOCH,
        {
            "StepLR(optimizer, 2)": "ReduceLROnPlateau(optimizer, patience=0)",
            "scheduler.step()": "scheduler.step(noise())",
        }
        | {"first = 0": "first = 0\ndef noise():\n    value = torch.rand(1); dist.all_reduce(value); return value"}
        | UNSEEDED,
        None,
    ),
    "rate-set-by-hand-from-a-metric": (
        BY_EPOCH,
        {
            "torch.optim.lr_scheduler.StepLR(optimizer, 2)": "nn.Identity()",
            "scheduler.step()": "optimizer.param_groups[0]['lr'] = plain[0].bias.abs().mean().item() / 10",
        }
        | UNSEEDED,
        None,
    ),
    "best-beside-last": (
        BY_STEP,
        {
            "    done += 1": "    done += 1\n    if done % 2 == 0 and RANK == 0:\n"
            "        save([plain.state_dict(), optimizer.state_dict()], 'out/top.pt')"
        },
        None,
    ),
    "moving-average": (
        BY_STEP,
        {
            "done = 0": "done, shadow = 0, torch.optim.swa_utils.AveragedModel(plain)",
            "    done += 1": "    done += 1\n    shadow.update_parameters(plain)",
            '"done": done': '"done": done, "shadow": shadow.state_dict()',
            '= state["done"]': '= state["done"]; shadow.load_state_dict(state["shadow"])',
        },
        None,
    ),
    "pointer-and-rotation": (
        BY_STEP,
        {
            'exists("out/last.pt")': 'exists("out/latest")',
            'load("out/last.pt")': 'load(open("out/latest").read())',
            '"done": done})': '"done": done}, f"out/{done}.pt"); write("out/new", f"out/{done}.pt")'
            '; os.replace("out/new", "out/latest"); done > 5 and os.remove(f"out/{done - 5}.pt")',
        },
        None,
    ),
    "saves-in-a-thread": (
        BY_STEP,
        {
            "done = 0": "done, pool = 0, __import__('concurrent.futures').futures.ThreadPoolExecutor(1)",
            "    torch.save(": "    time.sleep(0.1)\n    torch.save(",
            'save({"model"': 'pool.submit(save, copy.deepcopy({"model"',
            '"done": done})': '"done": done}))',
        },
        None,
    ),
    "predictions-at-each-step": (
        BY_STEP,
        {"    done += 1": "    done += 1\n    save(y, f'out/predictions-{RANK}.pt')"},
        None,
    ),
}
QUICK = ("seeded-shuffle", "best-beside-last")


@pytest.mark.parametrize("style", [pytest.param(each, marks=[sweep] * (each not in QUICK)) for each in STYLES])
def test_a_correct_style_passes(project, style):
    body, changes, note = STYLES[style]
    summary, notes = resumes(project, body, changes)
    assert "weights, optimizer state" in summary and "survived" in summary
    assert notes & {"random-state", "resume-position"} == ({note} if note else set())


@sweep
def test_rank_zero_may_hand_its_checkpoint_on(project):
    loading = "box = [torch.load('out/last.pt') if RANK == 0 and os.path.exists('out/last.pt') else None]\n"
    changes = {
        'if os.path.exists("out/last.pt"):': f"{loading}dist.broadcast_object_list(box)\nif box[0]:",
        'torch.load("out/last.pt")': "box[0]",
    }
    assert EVERYTHING in resumes(project, BY_STEP, changes, shared=[])[0]


@sweep
@pytest.mark.parametrize("nodes", [1, 4])
def test_it_resumes_on_other_nodes(project, nodes):
    assert f"moved to {nodes} node" in resumes(project, BY_STEP, settings={"nodes": nodes})[0]


HANDLERS = {
    "flag": {
        "done = 0": "done, warned = 0, torch.zeros(1)\n"
        "import signal; signal.signal(signal.SIGTERM, lambda *_: warned.add_(1))",
        "    if done % 5 == 0 and RANK == 0:": "    stop = warned.clone(); dist.all_reduce(stop)\n"
        "    if stop and RANK == 0:",
        '"done": done})': '"done": done})\n    if stop: break',
    },
    "direct": {
        "done % 5 == 0": "False",
        "done = 0": "done = 0\ndef leave(*_):\n    if RANK == 0: save({'model': plain.state_dict(), 'done': done, "
        "'optimizer': optimizer.state_dict()})\n    sys.exit(0)\nimport signal; signal.signal(signal.SIGTERM, leave)",
    },
}


@pytest.mark.parametrize("handler", ["flag", pytest.param("direct", marks=sweep)])
def test_a_job_that_saves_when_warned_loses_nothing(project, handler):
    summary, _ = resumes(project, BY_STEP, HANDLERS[handler], {"signal": "TERM"})
    assert "preempted with SIGTERM" in summary and "lost 0 steps" in summary


def test_a_job_that_saves_only_at_its_end_is_started_again_with_the_other_command(project):
    body = """
        model = DDP(net())
        if sys.argv[1:]:
            model.load_state_dict(torch.load("out/model.pt"))
        fit(model, batches(split_loader(rows())))
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "out/model.pt")
    """
    summary, _ = resumes(project, body, settings={"command": "python job.py resume"})
    assert summary == "started again after its end, 2 ranks resumed from step 8 with the same weights"


@pytest.mark.parametrize(
    ("body", "options", "advice"),
    [
        ("dist.barrier()", {}, "no step"),
        ("fit(DDP(net()), batches(split_loader(rows())))", {}, "wrote no checkpoint in 8 steps"),
        (BY_STEP, {"until_step": 3}, "--until-step"),
    ],
    ids=["no-training", "no-checkpoint", "stopped-early"],
)
def test_with_nothing_to_resume_it_makes_no_run(project, body, options, advice):
    run = training_job(project, body, check=["resume"], **options)
    assert advice in run.unknown() and not list(run.folder.variants.glob("*"))


def test_it_is_killed_after_the_checkpoint_that_the_command_names(project):
    changes = {
        'os.path.exists("out/last.pt")': "sys.argv[1:]",
        'load("out/last.pt")': "load(sys.argv[2])",
        '"done": done})': '"done": done}, f"out/step-{done}.pt")',
    }
    summary, _ = resumes(project, BY_STEP, changes, {"command": "python job.py --from out/step-10.pt"})
    assert summary == f"killed after step 15, 2 ranks resumed from step 10 {EVERYTHING}, and lost 5 steps"


@sweep
def test_a_run_with_faults_is_not_the_reference(project):
    faults = [{"preempt": {"signal": "KILL"}, "when": {"step": 7}}]
    run = resuming_job(project, BY_STEP, faults=faults).assert_passed()
    assert (run.folder.variants / "resume-uninterrupted").is_dir() and "a second time" in repr(run)
