"""The same mistake is found however the model is wrapped and wherever the result goes."""

import pytest
from support.evaluation import TRAINED, evaluating_job, holds, mismatch

HELPERS = TRAINED[TRAINED.index("def own_share") :]
LOSS = "totals = {}(sums(own_share(rows(32, seed=2))))\nloss = (totals[0] / totals[2]).item()\n"
FIT = "fit(model, batches(split_loader(rows(64))))\n"
MODELS = {
    "fsdp2": """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh, model = init_device_mesh("cpu", (WORLD,)), net()
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
"""
    + FIT,
    "fsdp": """
from torch.distributed.fsdp import FullyShardedDataParallel
model = FullyShardedDataParallel(net(), device_id=torch.device("cpu"))
"""
    + FIT,
    "by hand": """
model = net()
average(model.parameters())
for x, y in batches(split_loader(rows(64))):
    gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    average(gradients)
    for weight, gradient in zip(model.parameters(), gradients):
        weight.data -= 0.1 * gradient
""",
    "moving average": f"model = DDP(net())\n{FIT}model = copy.deepcopy(model.module).requires_grad_(False)\n",
    "compiled": f"model = torch.compile(DDP(net()), backend='eager')\n{FIT}",
    "scripted": f"model = DDP(torch.jit.script(net()))\n{FIT}",
    "no training": "torch.manual_seed(0)\nmodel = net().eval()\n",
}
SINKS = {
    "csv": 'import csv\ncsv.writer(open("log.csv", "w")).writerows([["epoch", "loss"], [1, loss]])',
    "tensorboard": 'from torch.utils.tensorboard import SummaryWriter\nSummaryWriter("tb").add_scalar("loss", loss, 1)',
    "wandb": 'import wandb\nwith wandb.init(mode="offline") as run: run.log({"loss": loss})',
    "aim": 'import aim\nrun = aim.Run(repo="aim")\nrun.track(loss, "loss", context={"subset": "val"})\nrun.close()',
    "record": 'import distlab\ndistlab.record("loss", loss)',
    "log file": 'import logging\nlogging.basicConfig(filename="run.log")\nlogging.warning("loss: %.4f", loss)',
}


def quick_ones(names, *quick):
    needs = {"aim": [pytest.mark.needs("aim")]}
    return [pytest.param(n, marks=[*needs.get(n, []), *[pytest.mark.sweep] * (n not in quick)]) for n in names]


@pytest.mark.parametrize("style", quick_ones(MODELS, "fsdp2"))
def test_any_model_gets_the_same_weights(project, style):
    start, show = MODELS[style] + HELPERS, "say(f'loss {loss:.4f}')"
    assert holds(project, LOSS.format("reduced") + show, start=start)
    mismatch(project, "one-share", LOSS.format("") + show, start=start)


@pytest.mark.parametrize("sink", quick_ones(SINKS, "csv"))
def test_a_result_is_found_wherever_it_goes(project, sink):
    publish = "".join(f"\n    {line}" for line in SINKS[sink].splitlines())
    finding = mismatch(project, "one-share", f"{LOSS.format('')}if RANK == 0:{publish}")
    assert "loss in " in finding.message and finding.source.startswith("job.py:")


def test_watched_files_behave_as_they_do_without_the_lab(project):
    body = r"""
    import io, pathlib
    open("a", "w", encoding="utf-16", newline="\r\n").write("é 1\n")
    assert pathlib.Path("a").read_bytes() == "é 1\r\n".encode("utf-16")
    with open("a", "a", buffering=1) as file:
        assert (file.name, file.mode, file.line_buffering) == ("a", "a", True) and isinstance(file, io.TextIOWrapper)
    class Keeper:
        opener = open
    Keeper().opener("a").close()
    try:
        file.write("late")
    except ValueError as error:
        assert error.__traceback__.tb_next is None
    """
    assert "evaluated no torch model" in evaluating_job(project, body).unknown()
