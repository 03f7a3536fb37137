"""`gradients`, `resume` and `evaluation`, on jobs that compute and draw their random numbers on a GPU."""

import pytest
from support.gpus import cuda_job, judged, notes_of
from support.resuming import BY_STEP, changed

TRAIN = """
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
for x, y in {batches}:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(x), y){factor}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
LOADED = "moved(batches(split_loader(rows(128), num_workers=1, pin_memory=True)))"
STEPS = {
    "moved": ("model = DDP(net(nn.Dropout()).cuda())", LOADED),
    "made-on-the-gpu": ("torch.manual_seed(RANK + WORLD)\nwith torch.device('cuda'): model = DDP(net())", LOADED),
    "drawn-on-the-gpu": (
        "model = DDP(net().cuda())",
        "((torch.randn(8, 8, device='cuda'), torch.randint(2, (8,), device='cuda')) for _ in range(8))",
    ),
    "tf32": (
        """
torch.set_float32_matmul_precision("high")
layers = [each for _ in range(3) for each in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
tail = nn.Flatten(), nn.Linear(4096, 2)
model = DDP(nn.Sequential(nn.Linear(8, 4096), nn.Unflatten(1, (64, 8, 8)), *layers, *tail).cuda())""",
        LOADED,
    ),
    "fsdp2-filled-in-shards": (
        """
from torch.distributed.fsdp import fully_shard
with torch.device("meta"): model = fully_shard(net())
model.to_empty(device="cuda")
for each in model.parameters(): nn.init.normal_(each, std=0.3)""",
        LOADED,
    ),
    "fsdp2": ("from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net().cuda())", LOADED),
}


def gradients(project, style, factor=""):
    model, batches = STEPS[style]
    return cuda_job(project, model + TRAIN.format(batches=batches, factor=factor), check=["gradients"])


@pytest.mark.parametrize("style", STEPS)
def test_a_correct_step_is_one_processes(either_in_sweeps, style):
    judged(gradients(either_in_sweeps, style), "gradients")


@pytest.mark.parametrize("style", ["made-on-the-gpu", "tf32"])
def test_a_loss_that_is_divided_twice(either_in_sweeps, style):
    finding = gradients(either_in_sweeps, style, " / WORLD").only("gradient-mismatch")
    assert (finding.what, finding.actual) == (["factor"], 0.5)


ON_THE_GPU = {
    "plain = net()": "plain = net(nn.Dropout()).cuda()",
    "sgd(model)": "torch.optim.AdamW(model.parameters(), fused=True)",
    "itertools.islice(batches(loader, 3), done, 20)": "moved(itertools.islice(batches(loader, 3), done, 15))",
}


def resuming(project, changes):
    return cuda_job(project, changed(BY_STEP, ON_THE_GPU | changes), shared=["out"], check=["resume"])


def test_a_job_that_resumes_with_other_dropout_masks(real):
    assert "random-state" in notes_of(judged(resuming(real, {}), "resume"))


def test_a_job_that_restores_its_gpus_generator(real):
    changes = {
        '"done": done}': '"done": done, "random": torch.cuda.get_rng_state()}',
        'done = state["done"]': 'done = state["done"]; torch.cuda.set_rng_state(state["random"])',
    }
    assert "random-state" not in notes_of(judged(resuming(real, changes), "resume"))


def test_a_job_whose_kernels_differ_from_run_to_run_resumes(real):
    scattering = """
def scattered(_, __, logits):
    spread = (logits.reshape(-1, 1) * torch.linspace(0, 1e-3, 4096, device="cuda")).reshape(-1)
    places = torch.arange(logits.numel(), device="cuda").repeat_interleave(4096)
    return logits.reshape(-1).index_add(0, places, spread).view_as(logits)
plain.register_forward_hook(scattered)
model = DDP(plain)"""
    judged(resuming(real, {"\nmodel = DDP(plain)": scattering}), "resume")


def test_shards_resume_from_a_distributed_checkpoint(either_in_sweeps):
    body = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = fully_shard(net().cuda())
        optimizer, loader = torch.optim.AdamW(model.parameters()), split_loader(rows())
        state = lambda: dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
        first = max((epoch + 1 for epoch in range(3) if os.path.exists(f"out/{epoch}/.metadata")), default=0)
        if first:
            dcp.load(saved := state(), checkpoint_id=f"out/{first - 1}")
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        for epoch in range(first, 3):
            loader.sampler.set_epoch(epoch)
            fit(model, moved(loader), optimizer)
            dcp.save(state(), checkpoint_id=f"out/{epoch}")
    """
    judged(cuda_job(either_in_sweeps, body, shared=["out"], check=["resume"]), "resume")


def test_an_optimizer_that_is_not_restored(either_in_sweeps):
    run = resuming(either_in_sweeps, {'optimizer.load_state_dict(state["optimizer"])': "pass"})
    assert run.only("resume-mismatch").what == ["optimizer"]


EVALUATE = """
torch.manual_seed(0)
model = DDP(net(nn.Dropout(0.2)).cuda())
fit(model, moved(split_loader(rows())))
with torch.autocast("cuda", torch.bfloat16):
    pairs = moved(DataLoader(Subset(rows(37, seed=2), range(RANK, 37, WORLD)), 8, pin_memory=True))
    pairs = [(x, y) for x, y in pairs]
    totals = torch.stack([evaluate(model.module, pairs), ones(()) * sum(len(y) for _, y in pairs)])
dist.all_reduce(totals)
RANK or print(f"val loss {totals[0] / totals[1]:.4f}")
"""


def evaluating(project, changes=None):
    return cuda_job(project, changed(EVALUATE, changes or {}), check=["evaluation"])


def test_a_result_of_all_ranks_holds(either_in_sweeps):
    judged(evaluating(either_in_sweeps), "evaluation")


def test_a_result_of_one_rank(either_in_sweeps):
    assert evaluating(either_in_sweeps, {"dist.all_reduce(totals)": ""}).only("metric-mismatch").what == ["one-share"]


NOISE = "x + torch.randn(x.shape, device='cuda')"


def test_noise_from_the_gpu_in_the_data_is_no_mismatch(either_in_sweeps):
    evaluating(either_in_sweeps, {"[(x, y)": f"[({NOISE}, y)"}).unknown()


def test_noise_from_the_gpu_in_the_model_is_no_mismatch(either):
    hook = f"model.module.register_forward_hook(lambda _, __, x: {NOISE})"
    assert "from run to run" in evaluating(either, {"with torch.auto": f"{hook}\nwith torch.auto"}).unknown()
