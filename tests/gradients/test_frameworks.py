"""The step under Lightning, Accelerate and `Trainer`."""

import pytest
from support.gradients import holds, mismatch

pytestmark = pytest.mark.sweep

LIGHTNING = """
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = language_model()

        def training_step(self, batch):
            return {loss}

        def validation_step(self, batch):
            self.log("val_loss", token_loss(self.body, *batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    L.Trainer(
        accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=1, logger=False, gradient_clip_val=0.1,
        enable_checkpointing=False, enable_progress_bar=False, accumulate_grad_batches=2, precision="bf16-mixed",
    ).fit(Model(), DataLoader(sentences(), 4, True, collate_fn=padded), DataLoader(sentences(8), 4, collate_fn=padded))
"""
ACCELERATE = """
    from accelerate import Accelerator

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows())

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), net(nn.BatchNorm1d(16))
    model, optimizer, loader = accelerator.prepare(model, sgd(model), {loader})
    for x, y in batches(loader):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y) * {factor})
            optimizer.step()
            optimizer.zero_grad()
"""
TRAINER = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def collate(some):
        tokens = pad_sequence(some, batch_first=True)
        return dict(input_ids=tokens, attention_mask=tokens > 0, labels=tokens.masked_fill(tokens == 0, -100))

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=1))
    arguments = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=5, per_device_train_batch_size=4, save_strategy="no",
        gradient_accumulation_steps=2, report_to=[], average_tokens_across_devices={},
    )
    Trainer(model, arguments, collate, sentences()).train()
"""
UNDER_LIGHTNING = {"joins": False, "warm": ["lightning"]}
UNDER_HUGGING_FACE = {"joins": False, "warm": ["accelerate", "transformers.trainer"]}


def test_lightning(project):
    holds(project, LIGHTNING.format(loss="token_loss(self.body, *batch, 'sum') / len(batch[0])"), **UNDER_LIGHTNING)


def test_lightning_with_a_mean_over_each_ranks_tokens(project):
    mismatch(project, "counts", LIGHTNING.format(loss="token_loss(self.body, *batch)"), **UNDER_LIGHTNING)


@pytest.mark.parametrize("loader", ["DataLoader(rows(61), 4, shuffle=True)", "DataLoader(Stream(), 4)"])
def test_accelerate(project, loader):
    assert "in 3 steps" in holds(project, ACCELERATE.format(loader=loader, factor=1), **UNDER_HUGGING_FACE)


def test_accelerate_with_a_loss_times_the_number_of_processes(project):
    body = ACCELERATE.format(loader="DataLoader(rows(), 4)", factor="accelerator.num_processes")
    assert mismatch(project, "factor", body, **UNDER_HUGGING_FACE).actual == 2


def test_trainer(project):
    assert "in 3 steps" in holds(project, TRAINER.format(True), **UNDER_HUGGING_FACE)


def test_trainer_that_does_not_average_tokens(project):
    mismatch(project, "counts", TRAINER.format(False), **UNDER_HUGGING_FACE)
