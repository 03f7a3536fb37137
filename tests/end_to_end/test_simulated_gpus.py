"""Code written for GPUs, on a real cluster that has none."""

import pytest

TRAIN = """
    torch.cuda.set_device({device})
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    model(torch.randn(4, 2, device="cuda")).sum().backward()
    tell(gpus=torch.cuda.device_count(), backend=dist.get_backend(), gradient=model.module.weight.grad.tolist())
    dist.barrier()
"""


def train(project, device="LOCAL_RANK", then="", **options):
    body = TRAIN.format(device=device) + f"    {then}\n    dist.destroy_process_group()"
    return project.torch_job(body, **{"ranks_per_node": 2, "gpus": "simulated", **options})


def test_each_node_has_a_gpu_for_each_of_its_ranks(project):
    run = train(project, ranks_per_node=[2, 1]).assert_clean()
    first, last = run.facts(0), run.facts(2)
    assert (run.result.gpus, first["gpus"], last["gpus"], first["backend"]) == ("simulated", 2, 1, "nccl")
    assert first["gradient"] == last["gradient"]


def test_a_global_rank_used_as_a_device_fails_on_the_second_node(project):
    finding = train(project, "RANK").only("rank-failed")
    assert finding.nodes == ["node1"] and "invalid device ordinal" in finding.message
    assert finding.source == project.line_of("set_device")


def test_two_ranks_on_one_device_fail(project):
    assert "Duplicate GPU detected" in train(project, "0").only("rank-failed").message


def test_a_feature_that_is_not_imitated_is_unknown(project):
    reason = train(project, then="torch.cuda.CUDAGraph()", ranks_per_node=1).unknown()
    assert f"CUDA graphs, at {project.line_of('CUDAGraph')}" in reason


@pytest.mark.parametrize(
    "body",
    [
        TRAIN.format(device="LOCAL_RANK"),
        'dist.init_process_group("nccl")',
        'torch.cuda.device_count() >= 2 or (print("This needs 2 GPUs. Exiting."), sys.exit())',
    ],
    ids=["set-device", "nccl", "exits-with-0"],
)
def test_without_them_the_run_is_unknown_and_names_the_flag(project, body):
    assert "--gpus simulated" in project.torch_job(body, gpus="none", rank_zero_only="out").unknown()


def test_nothing_is_changed_when_they_are_off(project):
    body = """
        dist.init_process_group("gloo")
        dist.barrier()
        tell(gpus=torch.cuda.device_count(), own=[type(each).__name__ for each in (torch.zeros, torch.Tensor.to)])
        dist.destroy_process_group()
    """
    facts = project.torch_job(body, gpus="none").assert_clean().facts(0)
    assert facts == {"gpus": 0, "own": ["builtin_function_or_method", "method_descriptor"]}


def test_an_ordinary_bug_after_a_fall_back_to_the_cpu_is_still_a_failure(project):
    body = """
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dist.init_process_group("gloo")
        torch.ones(2, device=device) @ torch.ones(2 + RANK)
        dist.barrier()
    """
    project.torch_job(body, gpus="none").only("rank-failed", [1])


def test_a_tensor_on_the_cpu_fails_under_nccl(project):
    finding = train(project, then="dist.all_reduce(torch.tensor(RANK))").only("rank-failed")
    assert "No backend type associated with device type cpu" in finding.message
    assert finding.source == project.line_of("all_reduce")


def test_a_call_that_only_nccl_has_is_compared_between_ranks(project):
    call = "dist.all_reduce(torch.ones(1, dtype=torch.long).cuda(), dist.ReduceOp.AVG if RANK else dist.ReduceOp.SUM)"
    assert "AVG" in train(project, then=call).only("collective-mismatch", [0]).message


def test_a_hang_in_a_call_that_only_nccl_has(project):
    call = "dist.all_reduce(torch.ones(1).cuda(), dist.ReduceOp.AVG) if RANK else dist.recv(torch.ones(1).cuda(), 1)"
    assert "all_reduce" in train(project, then=call, hang_after=1).only("hang", [0]).message


@pytest.mark.parametrize(
    ("saved", "loading", "noted"),
    [
        ("model.state_dict()", "", [[1, 3]]),
        ("model.state_dict()", ', map_location="cpu"', []),
        ("{name: each.cpu() for name, each in model.state_dict().items()}", "", []),
        ("torch.ones(3)", "", []),
    ],
    ids=["unmapped", "mapped", "copied-to-the-cpu", "never-on-a-gpu"],
)
def test_a_checkpoint_that_lands_on_another_ranks_gpu_gets_a_note(project, saved, loading, noted):
    then = f"""RANK or (torch.save({saved}, "out/new"), os.rename("out/new", "out/last.pt"))
    dist.barrier()
    torch.load("out/last.pt"{loading})"""
    notes = train(project, then=then, shared="out").assert_passed().result.notes
    assert [note.ranks for note in notes if note.kind == "map-location"] == noted
    assert all(project.line_of("torch.load") in note.message for note in notes if note.kind == "map-location")
