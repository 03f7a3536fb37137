"""CUDA and NCCL work in a node, and the usual mistakes with devices are named."""

import pytest
from support.gpus import JOIN, cuda_job

ALL_REDUCE = f"""{JOIN}
total = torch.tensor([RANK + 1.0], device="cuda")
dist.all_reduce(total)
tell(total=total.item(), count=torch.cuda.device_count())
dist.destroy_process_group()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_rank_computes_on_its_gpu(project_on_each_runtime, warm):
    run = project_on_each_runtime.torch_job(ALL_REDUCE, nodes=1, warm=warm).assert_passed()
    assert (run.result.gpus, run.facts(0)) == ("real", {"total": 1, "count": 1})
    assert len(run.result.notes) == 1 and "ran on real GPUs" in run.result.notes[0].message, repr(run)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_node_that_got_none_finds_none(project_on_each_runtime, warm):
    body = "dist.init_process_group('gloo'); dist.barrier(); tell(found=torch.cuda.is_available())"
    run = project_on_each_runtime.torch_job(body, gpus="none", warm=warm)
    assert run.assert_passed().facts(0) == {"found": False}


@pytest.mark.gpu
def test_a_job_that_needs_the_gpu_which_it_did_not_get_is_not_blamed(project):
    assert "--gpus simulated" in project.torch_job(ALL_REDUCE, gpus="none").unknown()


@pytest.mark.gpu
def test_gpus_are_simulated_beside_a_real_one(project):
    run = project.torch_job(ALL_REDUCE, ranks_per_node=2, gpus="simulated").assert_passed()
    assert run.facts(0) == {"total": 10, "count": 2}


@pytest.mark.gpu
def test_nccl_takes_nodes_for_hosts_and_uses_their_network(project_on_each_runtime, enough_gpus):
    run = project_on_each_runtime.torch_job(ALL_REDUCE, gpus="1", env=["NCCL_DEBUG=INFO"]).assert_passed()
    assert run.facts(0) == {"total": 3, "count": 1}
    assert "via NET/Socket" in run.log(0) and "via P2P" not in run.log(0) and "via SHM" not in run.log(0)


@pytest.mark.gpu
def test_ddp_passes_on_nccl(project_on_each_runtime, enough_gpus):
    run = project_on_each_runtime.run("ddp", ranks_per_node=1, gpus="1", warm=True).assert_passed()
    assert run.result.gpus == "real"


def test_ranks_reduce_under_torchrun(either):
    assert either.torch_job(ALL_REDUCE, launcher="torchrun").assert_passed().facts(1) == {"total": 3, "count": 1}


FORKED = """
ones(1)
list(DataLoader(rows(), 8, num_workers=1, collate_fn=lambda samples: samples[0][0].cuda()))
"""
MISTAKES = {
    "invalid device ordinal": ("torch.cuda.set_device(RANK)", {}),
    "No backend type associated with device type cpu": (JOIN + "dist.all_reduce(torch.ones(1))", {}),
    "Cannot re-initialize CUDA in forked subprocess": (JOIN + FORKED, {}),
    "Duplicate GPU detected": (
        'dist.init_process_group("nccl"); dist.all_reduce(ones(1))',
        {"nodes": 1, "ranks_per_node": 2},
    ),
}


@pytest.mark.parametrize("error", MISTAKES)
def test_a_mistake_with_devices_is_the_jobs(either_in_sweeps, error):
    body, options = MISTAKES[error]
    run = cuda_job(either_in_sweeps, body, joins=False, **options)
    finding = run.only("rank-failed")
    assert error in " ".join([finding.message, *finding.evidence]), repr(run)
