"""`make test-gpu`. The first two need one GPU, and the others two."""

import pytest
from distlab.runtimes.nvidia import local_gpus

pytestmark = pytest.mark.gpu

ALL_REDUCE = """
    torch.cuda.set_device(LOCAL_RANK)
    dist.init_process_group("nccl")
    total = torch.tensor([RANK + 1.0], device="cuda")
    dist.all_reduce(total)
    tell(total=total.item(), count=torch.cuda.device_count(), uuid=str(torch.cuda.get_device_properties(0).uuid))
    dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def _has_a_gpu():
    assert local_gpus(), "these tests need an NVIDIA GPU and nvidia-smi"


needs_two = pytest.mark.skipif("len(local_gpus()) < 2", reason="needs a second GPU")


@pytest.mark.parametrize("warm", [False, True])
def test_a_rank_computes_on_its_gpu(project_on_each_runtime, warm):
    run = project_on_each_runtime.torch_job(ALL_REDUCE, nodes=1, warm=warm).assert_passed()
    assert (run.result.gpus, run.facts(0)["total"], run.facts(0)["count"]) == ("real", 1, 1)


def test_a_node_that_got_none_finds_none(project_on_each_runtime):
    body = "dist.init_process_group('gloo'); dist.barrier(); tell(found=torch.cuda.is_available())"
    assert project_on_each_runtime.torch_job(body, gpus="none").assert_passed().facts(0) == {"found": False}


@needs_two
def test_nccl_takes_nodes_for_hosts_and_uses_their_network(project_on_each_runtime):
    run = project_on_each_runtime.torch_job(ALL_REDUCE, gpus="1", env=["NCCL_DEBUG=INFO"]).assert_passed()
    assert run.facts(0)["total"] == 3 and run.facts(0)["uuid"] != run.facts(1)["uuid"]
    assert "via NET/Socket" in run.log(0) and "via P2P" not in run.log(0) and "via SHM" not in run.log(0)


@needs_two
def test_ddp_passes_on_nccl(project_on_each_runtime):
    run = project_on_each_runtime.run("ddp", ranks_per_node=1, gpus="1").assert_passed()
    assert run.result.gpus == "real"
