"""A few steps of Transformers' Trainer on a tiny GPT-2, with made-up tokens."""

import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (80, 8))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        output_dir=folder,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model=model, args=arguments, train_dataset=samples).train()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
# Under plain torchrun, a gloo thread that has yet to free its last tensor aborts a Python that is shutting down.
time.sleep(0.05)
