"""Correct and buggy jobs under Lightning, Accelerate, `Trainer` and Ray Train."""

import textwrap

import pytest
from support.training import LIGHTNING_CLASSIFIER, fails, passes

pytestmark = pytest.mark.sweep

LIGHTNING = f"""{textwrap.indent(LIGHTNING_CLASSIFIER, " " * 8)}
        def train(*loaders, **options):
            model = Classifier(nn.BatchNorm1d(16), sgd)
            L.Trainer(
                accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=2, logger=False,
                enable_checkpointing=False, enable_progress_bar=False, **options,
            ).fit(model, *loaders)
"""
ACCELERATE = """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)

        def train(model, optimizer, loader):
            for epoch in range(2):
                for x, y in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(F.cross_entropy(model(x), y))
                        optimizer.step()
                        optimizer.zero_grad()

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(rows())

        model = net()
        optimizer = sgd(model)
"""
TRAINER = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        texts = torch.randint(50, (85, 8), generator=torch.Generator().manual_seed(0))
        records = [{"input_ids": tokens, "labels": tokens} for tokens in texts]

        def train(train_set, held_out, kind=Trainer):
            model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
            arguments = TrainingArguments(
                "out", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, per_device_train_batch_size=4,
                gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="no", report_to=[],
            )
            kind(model, arguments, train_dataset=train_set, eval_dataset=held_out).train()
"""
RAY_TRAIN = """
        import ray.train, ray.train.torch
        from ray.train.torch import prepare_data_loader, prepare_model

        def train(loop):
            ray.train.torch.TorchTrainer(
                loop,
                scaling_config=ray.train.ScalingConfig(num_workers=2),
                run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
            ).fit()
"""
UNDER_LIGHTNING = {"joins": False, "warm": ["lightning"]}
UNDER_HUGGING_FACE = {"joins": False, "warm": ["accelerate", "transformers.trainer"]}
UNDER_RAY = {"joins": False, "launcher": "ray", "warm": False, "shared": "results", "timeout": 300}


def test_lightning(project):
    body = """
        L.seed_everything(0)
        train_set, held_out = random_split(rows(95), [64, 31])
        train(DataLoader(train_set, 8, shuffle=True), DataLoader(held_out, 8), accumulate_grad_batches=2)
    """
    passes(project, LIGHTNING + body, **UNDER_LIGHTNING)


def test_lightning_with_an_unseeded_split(project):
    body = """
        train_set, held_out = random_split(rows(256), [192, 64])
        train(DataLoader(train_set, 32, shuffle=True), DataLoader(held_out, 8))
    """
    fails(project, "split-leak", LIGHTNING + body, **UNDER_LIGHTNING)


def test_lightning_with_a_stream_that_it_cannot_split(project):
    body = """
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(rows())

        train(DataLoader(Stream(), 8))
    """
    fails(project, "duplicate-data", LIGHTNING + body, ranks=[0, 1], **UNDER_LIGHTNING)


@pytest.mark.parametrize(
    "loader",
    [
        pytest.param("DataLoader(rows(61), 4, shuffle=True)", id="sharded"),
        pytest.param("DataLoader(Stream(), 4)", id="dispatched-by-rank-zero"),
    ],
)
def test_accelerate(project, loader):
    body = f"""
        train(*accelerator.prepare(model, optimizer, {loader}))
    """
    passes(project, ACCELERATE + body, **UNDER_HUGGING_FACE)


def test_accelerate_with_a_loader_that_was_not_prepared(project):
    body = """
        train(*accelerator.prepare(model, optimizer), DataLoader(rows(), 4, shuffle=True))
    """
    fails(project, "duplicate-data", ACCELERATE + body, ranks=[0, 1], **UNDER_HUGGING_FACE)


def test_accelerate_with_the_prepared_model_thrown_away(project):
    body = """
        _, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows(), 4, shuffle=True))
        train(model, optimizer, loader)
    """
    fails(project, "replica-drift", ACCELERATE + body, **UNDER_HUGGING_FACE)


def test_trainer(project):
    body = """
        train(records[:62], records[62:])
    """
    passes(project, TRAINER + body, **UNDER_HUGGING_FACE)


def test_trainer_with_a_split_made_before_it_sets_the_seed(project):
    body = """
        random.Random(RANK).shuffle(records)
        train(records[:62], records[62:])
    """
    fails(project, "split-leak", TRAINER + body, **UNDER_HUGGING_FACE)


def test_trainer_with_a_loss_from_the_unwrapped_model(project):
    body = """
        class Custom(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **_):
                outputs = self.model(**inputs)
                return (outputs.loss, outputs) if return_outputs else outputs.loss

        train(records[:62], records[62:], Custom)
    """
    fails(project, "replica-drift", TRAINER + body, **UNDER_HUGGING_FACE)


def test_accelerate_with_fsdp2(project):
    """While it broadcasts the weights, the optimizer holds stand-ins whose `data_ptr` is a number."""
    body = """
        from accelerate import Accelerator, FullyShardedDataParallelPlugin

        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=True)
        accelerator = Accelerator(fsdp_plugin=plugin)
        model = net()
        model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(rows(), 8, shuffle=True))
        fit(model, batches(loader), optimizer)
    """
    passes(project, body, gpus="simulated", **UNDER_HUGGING_FACE)


def test_ray_train(project):
    body = """
        def loop():
            loader = prepare_data_loader(DataLoader(rows(), 8, shuffle=True))
            fit(prepare_model(net()), batches(loader))

        train(loop)
    """
    passes(project, RAY_TRAIN + body, **UNDER_RAY)


def test_ray_train_with_a_loader_that_was_not_prepared(project):
    body = """
        train(lambda: fit(prepare_model(net()), batches(DataLoader(rows(), 8, shuffle=True))))
    """
    fails(project, "duplicate-data", RAY_TRAIN + body, ranks=[0, 1], **UNDER_RAY)
