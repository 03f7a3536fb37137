"""Frameworks in their GPU modes, on two simulated GPUs that are installed before torch's import."""

import os
from pathlib import Path
from unittest import mock

from distlab.probe import gpus
from support.forked_ranks import capture_events, main, ranks

capture_events()
gpus.install(2)

import accelerate  # noqa: E402
import lightning  # noqa: E402
import torch  # noqa: E402
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments  # noqa: E402


def assert_ranks_agree(model):
    weights = [None, None]
    torch.distributed.all_gather_object(weights, [each.tolist() for each in model.parameters()])
    assert weights[0] == weights[1] and torch.distributed.get_backend() == "nccl"


@ranks(2)
def case_accelerate(rank):
    from accelerate.test_utils.scripts import test_ops

    accelerator = accelerate.Accelerator()
    assert accelerator.distributed_type == "MULTI_GPU" and accelerator.device == torch.device("cuda", rank)
    with mock.patch.object(accelerate.PartialState(), "debug", True):
        assert accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist() == [0, 1]
    test_ops.main()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    def training_step(self, batch):
        assert self.device == torch.device("cuda", self.local_rank)
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@ranks(2)
def case_lightning(rank):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="gpu", devices=2, precision="16-mixed", sync_batchnorm=True, max_epochs=1, logger=False
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 2), batch_size=4, pin_memory=True))
    assert trainer.global_step == 2 and Path(trainer.checkpoint_callback.best_model_path).exists()
    assert trainer.validate(model, torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4)) == [{"rank": 0.5}]
    assert_ranks_agree(model)


@ranks(2)
def case_hugging_face_trainer(rank):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": [n, 1, 2, 3], "labels": [n, 1, 2, 3]} for n in range(8)]
    arguments = TrainingArguments(
        "out",
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=2,
        bf16=True,
        report_to=[],
        skip_memory_metrics=False,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    assert arguments.device == torch.device("cuda", rank)
    trainer.train()
    assert trainer.train(resume_from_checkpoint="out/checkpoint-1").global_step == 2
    assert trainer.evaluate()["eval_loss"] > 0
    assert_ranks_agree(model)


def case_ray_train(rank):
    """What a Ray Train worker does with the GPU that Ray gives it."""
    from ray.air._internal.device_manager import CUDATorchDeviceManager

    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    manager = CUDATorchDeviceManager()
    with mock.patch("ray.get_gpu_ids", return_value=[1]):
        (device,) = manager.get_devices()
    manager.set_device(device)
    stream = manager.create_stream(device)
    with manager.get_stream_context(stream):
        batch = torch.ones(1).to(device, non_blocking=True)
    manager.get_current_stream().wait_stream(stream)
    batch.record_stream(manager.get_current_stream())
    assert torch.cuda.current_device() == 1


main(globals())
