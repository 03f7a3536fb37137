"""What the lab makes of the installed torch, and of releases that it does not know."""

import re
from pathlib import Path

import pytest
from distlab.protocol.versions import KNOWN, is_known
from support.training import training_job

OTHER_TORCH = {
    "torch/__init__.py": '__version__ = "3.1.0a0+git"\nimport torch._C, torch.distributed.distributed_c10d',
    "torch/_C.py": "_distributed_c10d = None",
    "torch/distributed/__init__.py": "",
    "torch/distributed/distributed_c10d.py": "",
}


@pytest.mark.parametrize(
    ("library", "version", "known"),
    [
        ("torch", "2.3.1", False),
        ("torch", "2.4.0a0+git", True),
        ("torch", "2.10.0+cu128", True),
        ("torch", f"{KNOWN['torch'][1]}.3", True),
        ("torch", "2.100.0.dev1", False),
        ("ray", "2.44.0", False),
        ("ray", "2.44.1", True),
    ],
)
def test_which_releases_are_known(library, version, known):
    assert is_known(library, version) == known


def test_the_package_asks_for_the_oldest_known_releases():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert dict(re.findall(r'"(torch|ray)(?:\[.*\])?>=([\d.]+)"', text)) == {
        name: each[0] for name, each in KNOWN.items()
    }


def test_the_installed_torch_is_known_and_all_of_its_collectives_are_seen(project):
    result = training_job(project, "fit(DDP(net()), batches(split_loader(rows())))").assert_passed().result
    assert "unknown-version" not in [note.kind for note in result.notes]
    steps = int(re.search(r"(\d+) optimizer steps", result.check("replicas").summary)[1])
    assert int(re.search(r"(\d+) collectives", result.check("collectives").summary)[1]) > steps


def test_the_experiments_attach_in_a_cold_start_with_a_compiled_model_and_no_ddp(project):
    body = """
        torch.manual_seed(0)
        model = net()
        optimizer, compiled = sgd(model), torch.compile(model, backend="eager")
        for x, y in batches(split_loader(rows()), 1):
            optimizer.zero_grad()
            F.cross_entropy(compiled(x), y).backward()
            for each in model.parameters():
                dist.all_reduce(each.grad)
            optimizer.step()
    """
    run = training_job(project, body, warm=False, check=["gradients"])
    assert "2 times one process's" in run.only("gradient-mismatch").message


def test_a_rank_that_takes_one_more_step_hangs_in_backward(project):
    body = """
        dist.init_process_group("gloo")
        model, others = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), dist.new_group()
        for _ in range(4 - RANK):
            model(torch.ones(2)).sum().backward()
        dist.barrier(others)
    """
    finding = project.torch_job(body, hang_after=1).only("hang")
    assert f"backward's all_reduce at {project.line_of('backward')}" in finding.message


def test_an_unknown_torch_gets_a_note_and_a_probe_that_cannot_attach_makes_the_run_unknown(project):
    for name, text in OTHER_TORCH.items():
        project.write(name, text)
    run = project.job("import torch; barrier()", warm=False)
    assert "the probe process-group failed" in run.unknown()
    (note,) = (each for each in run.result.notes if each.kind == "unknown-version")
    assert "torch 3.1.0a0+git, and the lab knows 2.4 to" in note.message


def test_a_ray_that_is_too_old_to_start_is_not_the_jobs_fault(project):
    project.write("old/ray/__init__.py", '__version__ = "2.40.0"')
    run = project.job("pass", launcher="ray", warm=False, env=["PYTHONPATH=/no/such:old"])
    assert "needs ray 2.44.1 to" in run.unknown()
