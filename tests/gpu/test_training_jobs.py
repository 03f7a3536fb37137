"""The checks that are always on, on jobs whose tensors are on a GPU."""

import pytest
from support.gpus import cuda_job, judged, notes_of
from support.training import LIGHTNING_CLASSIFIER

ALL = ("data", "replicas", "collectives")
SCALED = """
model = DDP(net(nn.BatchNorm1d(16), nn.Linear(16, 512), nn.Linear(512, 16)).cuda(), device_ids=[LOCAL_RANK])
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused={}), torch.amp.GradScaler(init_scale=2.0**22)
for x, y in moved(batches(split_loader(rows(128), num_workers=2, pin_memory=True))):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
FIT = "fit(model, moved(batches(split_loader(rows()))))"
FSDP = "from torch.distributed.fsdp import *\ntorch.manual_seed(0)\n"
CORRECT = {
    "scaled": SCALED.format(False),
    "scaled-and-fused": SCALED.format(True),
    "synchronised-norm": f"model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net(nn.BatchNorm1d(16))).cuda())\n{FIT}",
    "fsdp": f"{FSDP}model = FullyShardedDataParallel(net(), device_id=LOCAL_RANK)\n{FIT}",
    "fsdp-offloaded": f"""{FSDP}
model = FullyShardedDataParallel(net(), device_id=LOCAL_RANK, cpu_offload=CPUOffload(True), use_orig_params=True)
{FIT}""",
    "fsdp2": f"{FSDP}model = fully_shard(net().cuda(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))\n{FIT}",
    "compiled": f"model = torch.compile(DDP(net().cuda()))\n{FIT}",
    "zero": """
from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(net().cuda())
fit(model, moved(batches(split_loader(rows()))), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))""",
    "by-hand": """
torch.manual_seed(0)
optimizer = sgd(model := net().cuda())
optimizer.register_step_pre_hook(lambda *_: average(each.grad for each in model.parameters()))
x, y = (each.cuda() for each in rows(128).tensors)
fit(model, zip(x[RANK::WORLD].split(8), y[RANK::WORLD].split(8)), optimizer)""",
}


def test_ddp(either):
    run = judged(cuda_job(either, f"model = DDP(net().cuda())\n{FIT}"), *ALL)
    assert run.result.check("replicas").summary == "the replicas agree after 8 optimizer steps"


@pytest.mark.parametrize("style", CORRECT)
def test_a_correct_job_passes(either_in_sweeps, style):
    run = judged(cuda_job(either_in_sweeps, CORRECT[style], timeout=240), *ALL)
    assert notes_of(run) <= {"gpus"}, repr(run)


GRAPHED = """
torch.manual_seed(0)
model, pairs = net(nn.Dropout()).cuda(), moved(batches(split_loader(rows())))
optimizer, (x, y) = torch.optim.Adam(model.parameters(), capturable=True), next(pairs)
def one_step():
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    average(each.grad for each in model.parameters())
    optimizer.step()
with torch.cuda.stream(side := torch.cuda.Stream()):
    one_step()
side.synchronize()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    one_step()
for new_x, new_y in pairs:
    x.copy_(new_x), y.copy_(new_y), graph.replay()
torch.cuda.synchronize()
del graph
"""


def test_a_step_in_a_cuda_graph(real):
    judged(cuda_job(real, GRAPHED), "replicas", "collectives")


def test_a_model_that_the_compiler_puts_in_cuda_graphs(real):
    judged(cuda_job(real, f"model = DDP(torch.compile(net().cuda(), mode='reduce-overhead'))\n{FIT}"), *ALL)


def test_two_ranks_of_a_node_share_the_compilers_caches(real):
    body = f"""
        os.environ["NCCL_HOSTID"] = str(RANK)  # So they may share the node's GPU.
        dist.init_process_group("nccl")
        model = torch.compile(DDP(net(nn.LayerNorm(16)).cuda()))
        {FIT}
        dist.destroy_process_group()
    """
    run = judged(cuda_job(real, body, joins=False, nodes=1, ranks_per_node=2, timeout=240), "files", *ALL)
    assert notes_of(run) == {"gpus"}, repr(run)


def test_a_job_that_forbids_waits_for_its_gpu(real):
    body = """
        optimizer = sgd(model := DDP(net().cuda()))
        for turn, (x, y) in enumerate(list(moved(batches(split_loader(rows()))))):
            torch.cuda.set_sync_debug_mode("error" if turn > 2 else "default")
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        tell(mode=torch.cuda.get_sync_debug_mode())
    """
    assert judged(cuda_job(real, body), *ALL).facts(0) == {"mode": 2}


BUGS = {
    "duplicate-data": "fit(DDP(net().cuda()), moved(batches(DataLoader(rows(), 8, pin_memory=True, num_workers=2))))",
    "same-order": """
model, loader = DDP(net().cuda()), split_loader(rows(), pin_memory=True)
fit(model, moved(pair for _ in range(2) for pair in loader))""",
    "replica-drift": f"wrapped = DDP(model := net().cuda())\n{FIT}",
    "non-finite": "fit(DDP(net().cuda()), ((x / (1 - RANK), y) for x, y in moved(split_loader(rows()))))",
}


@pytest.mark.parametrize("kind", BUGS)
def test_a_planted_bug_is_found(either_in_sweeps, kind):
    cuda_job(either_in_sweeps, BUGS[kind]).only(kind)


@pytest.mark.parametrize(("seed", "is_noted"), [("0", True), ("RANK", False)])
def test_one_seed_for_the_dropout_of_all_ranks_is_a_note(real, seed, is_noted):
    body = f"torch.manual_seed(0); torch.cuda.manual_seed({seed})\nmodel = DDP(net(nn.Dropout()).cuda())\n{FIT}"
    assert ("one-random-stream" in notes_of(cuda_job(real, body).assert_passed())) == is_noted


LIGHTNING = f"""{LIGHTNING_CLASSIFIER}
L.seed_everything(0)
L.Trainer(
    accelerator="gpu", strategy="ddp", devices=1, num_nodes=WORLD, max_epochs=3, precision="16-mixed", logger=False,
    enable_progress_bar=False, callbacks=L.pytorch.callbacks.ModelCheckpoint("out", save_last=True),
).fit(
    Classifier(nn.Dropout(0.1), lambda model: torch.optim.AdamW(model.parameters())),
    DataLoader(rows(), 8, shuffle=True, pin_memory=True), DataLoader(rows(32, seed=2), 8),
    ckpt_path="out/last.ckpt" if os.path.exists("out/last.ckpt") else None,
)
"""
TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

texts = torch.randint(50, (80, 8), generator=torch.Generator().manual_seed(0))
records = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "out", bf16=True, num_train_epochs=2, per_device_train_batch_size=4, eval_strategy="epoch", save_steps=5,
    report_to=[], disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=records[:64], eval_dataset=records[64:]).train(get_last_checkpoint("out"))
"""
FRAMEWORKS = {"lightning": (LIGHTNING, ["lightning"]), "trainer": (TRAINER, ["accelerate", "transformers.trainer"])}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_holds_in_an_audit(either_in_sweeps, name):
    body, warm = FRAMEWORKS[name]
    run = cuda_job(either_in_sweeps, body, joins=False, warm=warm, shared=["out"], set={"audit": {"clusters": False}})
    judged(run, *ALL, "gradients", "resume", "evaluation")
