"""DeepSpeed with its own optimizers on two simulated GPUs, against torch's on the whole batch."""

import copy
import os

from distlab.probe import gpus
from support.forked_ranks import capture_events, main, ranks

os.environ["CXX"] = "/no/compiler"
capture_events()
gpus.install(2)

import deepspeed  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402


def train(rank, is_decoupled=True, **zero):
    torch.manual_seed(0)
    plain, batches = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)), torch.randn(4, 2, 3, 4)
    settings = {"lr": 0.1, "weight_decay": 0.1}
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "optimizer": {"type": "Adam", "params": settings | {"adam_w_mode": is_decoupled}},
    }
    models = [copy.deepcopy(plain) for _ in range(2)]
    first, second = (deepspeed.initialize(model=m, model_parameters=m.parameters(), config=config)[0] for m in models)
    reference = (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(plain.parameters(), **settings)
    for engine, batch in zip((first, first, second, second), batches, strict=True):
        if engine is second and not second.global_steps:
            first.save_checkpoint("out")
            second.load_checkpoint("out")
        engine.backward(engine(batch[rank].to(engine.device)).square().mean())
        engine.step()
        reference.zero_grad()
        plain(batch).square().mean().backward()
        reference.step()
    with torch.no_grad():
        torch.testing.assert_close(second(batches), plain(batches))


@ranks(2)
def case_zero_1(rank):
    train(rank, stage=1)


@ranks(2)
def case_zero_2_with_plain_decay(rank):
    train(rank, is_decoupled=False, stage=2)


@ranks(2)
def case_zero_3(rank):
    train(rank, stage=3)


@ranks(2)
def case_offloaded(rank):
    train(rank, stage=2, offload_optimizer={"device": "cpu"})


def case_other_kernels(rank):
    with pytest.raises(RuntimeError, match="do not imitate DeepSpeed's fused_lamb kernels"):
        deepspeed.ops.lamb.FusedLamb(torch.nn.Linear(1, 1).cuda().parameters())


main(globals())
