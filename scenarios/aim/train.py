"""Trains a tiny BERT on made-up sentences with a Hugging Face Trainer, and tracks it with Aim."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tracking import Tracking, summarize
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

OUT = "out"
VOCABULARY = 32


def make_sentences(count: int) -> list[dict[str, torch.Tensor]]:
    sentences = torch.randint(VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": words, "labels": (words[0] >= VOCABULARY // 2).long()} for words in sentences]


def write_info(run_hash: str, world_size: int) -> None:
    metrics = summarize(OUT, run_hash)
    workers = [row for row in metrics if row["name"] == "__system__cpu" and "rank" in row["context"]]
    info = {
        "run_hash": run_hash,
        "world_size": world_size,
        "workers": len(workers),
        "worker_samples": sum(row["count"] for row in workers),
        "metrics": metrics,
    }
    Path(OUT, "aim_info.json").write_text(json.dumps(info, indent=2))


def main() -> None:
    arguments = TrainingArguments(
        OUT,
        use_cpu=not torch.cuda.is_available(),
        max_steps=12,
        learning_rate=0.01,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        average_tokens_across_devices=False,
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, **shape))
    tracking = Tracking(repo=OUT)
    trainer = Trainer(model, arguments, train_dataset=make_sentences(256), callbacks=[tracking])
    trainer.train()

    is_main = trainer.is_world_process_zero()
    run_hash = tracking.experiment.hash if is_main else None
    # Stands in for work that takes each rank a different time, such as predicting on its own shard.
    time.sleep(0.5 * arguments.process_index)
    tracking.finish()
    if is_main:
        write_info(run_hash, arguments.world_size)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
