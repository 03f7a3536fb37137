"""Resuming through sharded checkpoints, frameworks, several optimizers and other launchers."""

import pytest
from support.resuming import BY_STEP, resumes, resuming_job

pytestmark = pytest.mark.sweep
EVERYTHING = "with the same weights, optimizer state, learning rate and samples"

SHARDED = """
    import glob, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net())
    optimizer = torch.optim.AdamW(model.parameters())
    loader, first = split_loader(rows(), 16 // dist.get_world_size()), 0
    if whole := sorted(glob.glob("out/epoch-*/.metadata")):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=os.path.dirname(whole[-1]))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = int(whole[-1].split("/")[1][-1]) + 1
    for epoch in range(first, 3):
        loader.sampler.set_epoch(epoch)
        fit(model, loader, optimizer)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.save(state, checkpoint_id=f"out/epoch-{epoch}")
"""
IN_THE_BACKGROUND = {
    "loader, first =": "group, saving = dist.new_group(), None\nloader, first =",
    "dcp.save(state,": "saving and saving.result(); saving = dcp.async_save(state, process_group=group,",
    '{epoch}")': '{epoch}")\nsaving and saving.result()',
}


def test_a_distributed_checkpoint_resumes_on_fewer_nodes_too(project):
    summary, _ = resumes(project, SHARDED, settings={"nodes": 1})
    assert EVERYTHING in summary and "moved to 1 node" in summary and "survived" in summary


def test_a_distributed_checkpoint_may_be_saved_in_the_background(project):
    assert EVERYTHING in resumes(project, SHARDED, IN_THE_BACKGROUND)[0]


def test_a_distributed_checkpoint_is_not_whole_before_its_index_is_there(project):
    resuming_job(project, SHARDED, {"/.metadata": "/__0_0.distcp"}).only("torn-checkpoint")


def test_loading_into_an_optimizer_that_has_no_state_loads_nothing(project):
    changes = {
        'state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))': (
            'state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}'
        ),
        'set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])': (
            'optimizer.load_state_dict(state["optimizer"])'
        ),
    }
    assert resuming_job(project, SHARDED, changes).only("resume-mismatch").what == ["optimizer"]


def test_zero_gathers_its_state_on_rank_zero(project):
    changes = {
        "sgd(model)": "ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)",
        "plain = net()": "from torch.distributed.optim import ZeroRedundancyOptimizer\nplain = net()",
        "    done += 1": "    done += 1\n    done % 5 or optimizer.consolidate_state_dict()",
    }
    assert EVERYTHING in resumes(project, BY_STEP, changes, {"nodes": 1})[0]


ACCELERATE = """
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = net(nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    loader = DataLoader(rows(128), 4)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    done = int(open("out/latest").read()) if os.path.exists("out/latest") else 0
    if done:
        accelerator.load_state(f"out/{done}")
    while done < 32:
        for x, y in accelerator.skip_first_batches(loader, done % 16):
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            done += 1
            if done % 10 == 0:
                accelerator.save_state(f"out/{done}")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    write("out/new", str(done))
                    os.replace("out/new", "out/latest")
    accelerator.end_training()
"""


def test_accelerate_restores_all_but_the_place_in_the_data(project):
    options = {"joins": False, "warm": ["accelerate"]}
    summary, notes = resumes(project, ACCELERATE, **options)
    # It restores the random state, and the loader that begins after that draws a seed from it.
    assert EVERYTHING in summary and "random-state" in notes
    assert resuming_job(project, ACCELERATE, {"done % 16": "0"}, **options).only("resume-mismatch").what == ["data"]


TWO_OPTIMIZERS = """
    maker, critic = DDP(nn.Linear(4, 8)), DDP(net())
    parts = [maker, critic, torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())]
    done = 0
    if os.path.exists("out/gan.pt"):
        done, states = torch.load("out/gan.pt")
        for part, state in zip(parts, states):
            part.load_state_dict(state)
    for x, y in itertools.islice(batches(split_loader(rows()), 3), done, None):
        step(critic, parts[3], torch.cat([x, maker.module(torch.randn(8, 4)).detach()]), torch.arange(16) // 8)
        step(lambda noise: critic(maker(noise)), parts[2], torch.randn(8, 4), y * 0)
        done += 1
        if done % 3 == 0 and dist.get_rank() == 0:
            torch.save((done, [part.state_dict() for part in parts]), "out/new")
            os.replace("out/new", "out/gan.pt")
"""


def test_each_of_two_optimizers_is_compared(project):
    assert EVERYTHING in resumes(project, TWO_OPTIMIZERS)[0]
    finding = resuming_job(project, TWO_OPTIMIZERS, {"zip(parts,": "zip(parts[:3],"}).only("resume-mismatch")
    assert finding.what == ["optimizer"]


LIGHTNING = """
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = net()

        def training_step(self, batch):
            return F.cross_entropy(self.body(batch[0]), batch[1])

        def configure_optimizers(self):
            return [optimizer := sgd(self)], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    saving = L.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
    L.Trainer(
        accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=2, logger=False,
        enable_progress_bar=False, callbacks=[saving],
    ).fit(Classifier(), DataLoader(rows(), 8, shuffle=True), ckpt_path="last")
"""


def test_lightning_resumes_at_the_end_of_an_epoch_and_its_own_save_is_a_note(project):
    options = {"joins": False, "warm": ["lightning"]}
    summary, notes = resumes(project, LIGHTNING, **options)
    assert EVERYTHING in summary and "torn-save" in notes
    within = {"save_last=True": "save_last=True, every_n_train_steps=3"}
    assert resuming_job(project, LIGHTNING, within, **options).only("resume-mismatch").what == ["data"]


def test_lightning_is_not_killed_before_the_checkpoint_that_the_command_names(project):
    changes = {'ckpt_path="last"': "ckpt_path=(sys.argv[1:] or [None])[0]"}
    settings = {"command": "python job.py out/last.ckpt"}
    run = resuming_job(project, LIGHTNING, changes, settings, joins=False, warm=["lightning"]).assert_passed()
    (note,) = (each.message for each in run.result.notes if each.kind == "torn-save")
    assert f"out/last.ckpt half written at {project.line_of('.fit(')}" in note


def test_a_pickle_with_the_time_in_its_name_under_torchrun(project):
    changes = {
        'torch.save(state, path + ".part")': 'with open(path + ".part", "wb") as file: pickle.dump(state, file)',
        "done = 0": "done = 0\nimport glob, pickle\nfound = sorted(glob.glob('out/*.state'))",
        'os.path.exists("out/last.pt")': "found",
        'torch.load("out/last.pt")': 'pickle.load(open(found[-1], "rb"))',
        '"done": done})': '"done": done}, f"out/{time.time_ns()}.state")',
        "done % 5": "done % 10",
    }
    summary, _ = resumes(project, BY_STEP, changes, launcher="torchrun", warm=False)
    assert EVERYTHING in summary and "survived" in summary
