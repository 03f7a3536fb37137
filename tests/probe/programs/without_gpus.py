"""Jobs that ask for GPUs on a node that has none."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import torch._dynamo
import torch.distributed as dist
from support.forked_ranks import capture_events, main

capture_events()

from distlab.probe.torch import gpu_demand  # noqa: E402


def case_wants_set_device(rank):
    torch.cuda.set_device(0)


def case_wants_accelerator(rank):
    torch.accelerator.set_device_index(0)


def case_wants_tensor(rank):
    torch.nn.Linear(1, 1).to("cuda")


def case_wants_nccl(rank):
    dist.init_process_group("nccl")


def case_wants_modulus(rank):
    print(rank % torch.cuda.device_count())


def case_wants_assertion(rank):
    assert torch.cuda.is_available()


def case_wants_two(rank):
    count = torch.accelerator.device_count()
    assert count >= 2


def case_falls_back(rank):
    for _ in range(3):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    assert device == "tpu"


def case_never_asks(rank):
    model = torch.nn.Linear(1, 1)
    for batch in torch.utils.data.DataLoader(torch.ones(2, 1)):
        model(batch).sum().backward()
        torch.optim.Adam(model.parameters()).step()


def case_compiled_question(rank):
    double = torch.compile(lambda x: x if torch.cuda.is_available() else 2 * x, backend="eager", fullgraph=True)
    assert double(torch.ones(1)).item() == 2
    # This makes the compiler look up torch's functions anew.
    dist.init_process_group("gloo")
    torch.compiler.reset()
    assert double(torch.ones(1)).item() == 2


main(globals(), prepare=gpu_demand.install)
