"""Jobs that are built on others' libraries, in their GPU modes."""

import json
import os

import pytest

TRAINER = """
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("example/tiny")
assert model.get_input_embeddings().weight.eq(0.25).all(), "these are not the cached weights"
rows = [{"input_ids": [n, 1, 2, 3], "labels": [n, 1, 2, 3]} for n in range(8)]
arguments = TrainingArguments("out", max_steps=2, save_steps=2, per_device_train_batch_size=2, bf16=True, report_to=[])
Trainer(model, arguments, train_dataset=rows).train()
print("trained on", arguments.device, "among", arguments.world_size)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A home folder whose Hugging Face cache holds one tiny model, laid out as the hub's client does."""
    import numpy
    from safetensors.numpy import save_file

    home = tmp_path_factory.mktemp("home")
    model, revision = home / ".cache/huggingface/hub/models--example--tiny", "0" * 40
    for folder in ("blobs", "refs", f"snapshots/{revision}"):
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text(revision)
    config = {"model_type": "gpt2", "vocab_size": 8, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    (model / "blobs/config.json").write_text(json.dumps(config))
    weights = {"transformer.wte.weight": numpy.full((8, 8), 0.25, "float32")}
    save_file(weights, model / "blobs/model.safetensors", {"format": "pt"})
    for name in ("config.json", "model.safetensors"):
        os.symlink(f"../../blobs/{name}", model / "snapshots" / revision / name)
    return home


@pytest.fixture
def run_trainer(project, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    project.write("train.py", TRAINER)
    warm = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
    return lambda **options: project.run(command="python train.py", gpus="simulated", warm=warm, **options)


def test_accelerates_own_test_of_its_operations_passes(project):
    command = "python -m accelerate.test_utils.scripts.test_ops"
    run = project.run(command=command, ranks_per_node=2, gpus="simulated", warm=True).assert_clean()
    assert "MULTI_GPU" in run.log(0) and "testing reduce_mean" in run.log(0)


def test_a_trainer_reads_its_model_from_a_mounted_cache(run_trainer):
    run = run_trainer(mount="~/.cache/huggingface", shared="out", rank_zero_only="out/*/model.safetensors")
    assert "trained on cuda:0 among 2" in run.assert_passed().log(1)
    assert [note.kind for note in run.result.notes] == ["one-random-stream"]


@pytest.mark.sweep
def test_without_the_cache_the_run_is_unknown_and_names_the_flag(run_trainer):
    assert "--mount ~/.cache/huggingface" in run_trainer().unknown()
