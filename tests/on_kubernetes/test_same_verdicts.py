"""What the lab finds on two machines with different clocks is what it finds on namespaces."""

import pytest
from support.jobs import Project

pytestmark = [pytest.mark.sweep, pytest.mark.needs("torch")]

JOIN = "dist.init_process_group('gloo')\n"
MEAN_OF_MEANS = """
import distlab
values = torch.arange(10.0)[: 3 if RANK else 10]
distlab.record("loss", values.mean(), weight=len(values))
total = values.mean()
dist.all_reduce(total)
RANK or write("metrics.json", json.dumps({"loss": total.item() / WORLD}))
"""
WEIGHTED = {"published": {"json": "metrics.json", "key": "loss"}, "equals": {"weighted_mean": {"recorded": "loss"}}}
PLANTED = {
    "write-conflict": ("torch.save({}, 'out/model.pt')\ndist.barrier()", {"shared": ["out"]}),
    "read-race": (
        "if RANK == 0:\n    time.sleep(2)\n    write('out/vocab')\nelse:\n    open('out/vocab')\ndist.barrier()",
        {"shared": ["out"]},
    ),
    "port-in-use": ("server = socket.create_server(('', 6006))\ndist.barrier()", {"ranks_per_node": 2}),
    "metric-mismatch": (MEAN_OF_MEANS, {"set": {"checks.metrics": [WEIGHTED]}}),
    "hang": ("if RANK == 0:\n    dist.barrier()\nelse:\n    dist.recv(torch.zeros(1), 0)", {"hang_after": 3}),
}
TRAINING = """
import os, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, first = torch.optim.Adam(model.parameters(), lr=0.01), 0
if os.path.exists("out/last.pt"):
    saved = torch.load("out/last.pt")
    model.load_state_dict(saved["model"])
    first = saved["epoch"] + 1
sampler = DistributedSampler(data)
for epoch in range(first, 4):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(data, batch_size=8, sampler=sampler):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "epoch": epoch}, "out/last.tmp")
        os.replace("out/last.tmp", "out/last.pt")
    dist.barrier()
del model
dist.destroy_process_group()
"""


@pytest.fixture
def here(shared_lab, tmp_path):
    (tmp_path / "here").mkdir()
    return Project(shared_lab, tmp_path / "here", "namespaces")


def gist(run):
    findings = [(each.kind, each.source, each.path, each.what) for each in run.result.findings]
    return run.verdict, findings, {check.name: check.verdict for check in run.result.checks}


def assert_same(there, here):
    assert len(set(there.folder.read_history().run.machines.values())) == 2
    assert gist(there) == gist(here), f"{there!r}\n{here!r}"


@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_bug(pod_project, here, kind):
    body, options = PLANTED[kind]
    there, reference = (each.torch_job(JOIN + body, **options) for each in (pod_project, here))
    assert kind in there.kinds, repr(there)
    assert_same(there, reference)
    # Which of a node's ranks loses a port is a matter of luck.
    assert kind == "port-in-use" or there.result.findings[0].ranks == reference.result.findings[0].ranks


def test_ddp(pod_project, here):
    assert_same(pod_project.run("ddp", has_torch=True).assert_clean(), here.run("ddp").assert_clean())


def test_an_audit_of_a_job_that_forgets_its_optimizer(pod_project, here):
    runs = []
    for project in (pod_project, here):
        project.write("train.py", TRAINING)
        job = {"command": "python train.py", "launcher": "env", "ranks_per_node": 1}
        scenario = {"cluster": {"shared": ["out"]}, "jobs": {"main": job}, "audit": {"budget": 1200}}
        runs.append(project.run(scenario, warm=True))
    assert runs[0].only("resume-mismatch").what == ["optimizer"]
    assert_same(*runs)
