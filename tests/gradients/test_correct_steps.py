"""Correct jobs in many styles pass, and those whose step one process cannot take have no finding."""

import struct

import pytest
from support.gradients import checked, holds, why_not

sweep = pytest.mark.sweep
PLAIN = "train(DDP(net()), batches(split_loader(rows())), {})"

STYLES = {
    "dropout-batch-norm-augmentation-and-a-scaled-rate": """
        model = DDP(net(nn.BatchNorm1d(16), nn.Dropout(0.5)))
        loader = split_loader(Augmented(rows()), num_workers=2, persistent_workers=True)
        next(iter(loader))
        train(model, batches(loader), optimizer=torch.optim.AdamW(model.parameters(), lr=0.01 * WORLD))
    """,
    "accumulation-divided-by-the-world-size": """
        torch.manual_seed(RANK)
        text, steps = np.arange(999) * 7 % 20, 4 // WORLD
        def get_batch():
            starts = torch.randint(900, (3,))
            return [torch.stack([torch.from_numpy(text[at + by : at + by + 6]) for at in starts]) for by in (0, 1)]
        model = DDP(language_model())
        optimizer, (x, y) = sgd(model), get_batch()
        with torch.no_grad():
            token_loss(model, *get_batch())
        for _ in range(4):
            for left in reversed(range(steps)):
                model.require_backward_grad_sync = not left
                loss = token_loss(model, x, y) / steps
                x, y = get_batch()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "a-stream": """
        class Stream(IterableDataset):
            def __iter__(self):
                return ({"x": x, "y": int(y)} for x, y in rows(32, seed=RANK))
        train(DDP(net()), ((each["x"], each["y"]) for each in DataLoader(Stream(), 4)))
    """,
    "a-dataset-of-whole-batches": """
        train(DDP(net()), DataLoader([rows(4, seed=10 * RANK + each).tensors for each in range(5)], None))
    """,
    "slices-of-a-global-batch": """
        x, y = rows().tensors
        train(DDP(net()), ((x[at : at + 16][RANK::WORLD], y[at : at + 16][RANK::WORLD]) for at in range(0, 64, 16)))
    """,
    "numpy-batches": """
        numbers = np.random.default_rng(RANK)
        drawn = (numbers.normal(size=(5, 8)) for _ in range(6))
        train(DDP(net()), ((torch.from_numpy(x).float(), torch.tensor(x[:, 0] > 0).long()) for x in drawn))
    """,
    "a-loss-scaler-and-autocast": """
        model, scaler = DDP(net()), torch.amp.GradScaler("cpu", init_scale=2.0**40)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for x, y in batches(split_loader(rows()), epochs=10):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x.half()), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """,
    "weights-in-bfloat16": "train(DDP(net().bfloat16()), ((x.bfloat16(), y) for x, y in split_loader(rows())))",
    "gradients-sent-in-16-bits": """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        model = DDP(net())
        model.register_comm_hook(None, fp16_compress_hook)
        train(model, batches(split_loader(rows(128))))
    """,
    "two-optimizers-and-noise": """
        torch.manual_seed(RANK)
        maker, critic = DDP(nn.Linear(3, 8)), DDP(net())
        for_maker, for_critic = sgd(maker), sgd(critic)
        real, fake = torch.ones(4).long(), torch.zeros(4).long()
        for x, _ in batches(split_loader(rows(), 4)):
            made = maker(torch.randn(4, 3))
            for_critic.zero_grad()
            F.cross_entropy(critic(x), real).backward()
            F.cross_entropy(critic(made.detach()), fake).backward()
            for_critic.step()
            for_maker.zero_grad()
            F.cross_entropy(critic(made), real).backward()
            for_maker.step()
    """,
    "noise-inside-the-model": """
        class Noisy(nn.Module):
            def forward(self, z):
                return z + torch.randn_like(z)
        train(DDP(net(Noisy())), batches(split_loader(rows())))
    """,
    "ddp-only-on-several-ranks-and-compiled": """
        model = nn.ModuleDict({"body": DDP(net()) if WORLD > 1 else net()})
        train(torch.compile(model.body, backend="eager"), batches(split_loader(rows())))
    """,
    "a-sharded-optimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(net())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        train(model, batches(split_loader(rows())), optimizer=optimizer)
    """,
    "weights-drawn-after-sharding": """
        from torch.distributed.fsdp import fully_shard
        with torch.device("meta"):
            model = net()
        fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,))).to_empty(device="cpu")
        model[0].reset_parameters(), model[2].reset_parameters()
        train(model, batches(split_loader(rows())))
    """,
    "a-sum-over-a-constant-batch-size": PLAIN.format("lambda *pair: F.cross_entropy(*pair, reduction='sum') / 8"),
    "a-summed-loss-times-the-world-size": PLAIN.format("lambda *pair: F.cross_entropy(*pair, reduction='sum') * WORLD"),
    "a-sum-over-the-ranks-and-a-smaller-rate": """
        torch.manual_seed(0)
        model = net()
        reduce = lambda: [dist.all_reduce(each) for each in gradients_of(model)]
        train(model, batches(split_loader(rows())), then=reduce, optimizer=sgd(model, 0.1 / WORLD))
    """,
    "a-world-size-written-as-a-number": """
        torch.manual_seed(0)
        model = net()
        reduce = lambda: [(dist.all_reduce(each), each.div_(2)) for each in gradients_of(model)]
        train(model, batches(split_loader(rows())), then=reduce)
    """,
    "unequal-batches-over-a-constant-total": """
        sizes = [3, 9][:WORLD]
        pairs = ((torch.randn(sizes[RANK], 8), torch.randint(2, (sizes[RANK],))) for _ in range(4))
        train(DDP(net()), pairs, lambda *pair: F.cross_entropy(*pair, reduction="sum") * WORLD / sum(sizes))
    """,
    "a-mask-over-the-count-of-all-ranks": """
        model, (x, _), lengths = DDP(nn.Linear(8, 8)), rows(seed=RANK).tensors, torch.randint(1, 9, (64,))
        optimizer = sgd(model)
        for at in torch.arange(32).split(8):
            mask = (torch.arange(8) < lengths[at, None]).float()
            average([count := mask.sum()])
            optimizer.zero_grad()
            ((model(x[at]) - x[at]).square() * (mask / count)).sum().backward()
            optimizer.step()
    """,
    "a-model-of-functions": """
        weights = torch.zeros(8, 2, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=0.1)
        pairs = ((torch.randn(5, 8), torch.randint(2, (5,))) for _ in range(4))
        train(lambda x: x @ weights, pairs, then=lambda: average([weights.grad]), optimizer=optimizer)
    """,
}


@pytest.mark.parametrize("style", [pytest.param(name, marks=[sweep] * (at > 1)) for at, name in enumerate(STYLES)])
def test_a_correct_job_passes(project, style):
    steps = 6 if style.startswith("two-optimizers") else 3
    assert f"in {steps} steps" in holds(project, STYLES[style])


def test_a_summed_loss_is_a_note(project):
    holds(project, PLAIN.format("nn.CrossEntropyLoss(reduction='sum')"), notes=["summed-loss"])


def test_in_batch_negatives_cannot_be_compared(project):
    loss = "lambda z, _: F.cross_entropy(z @ z.flip(1).T, torch.arange(len(z)))"
    assert "contrastive loss" in why_not(project, PLAIN.format(loss))


UNCOMPARABLE = {
    "a-root-of-a-mean": ("share a batch", PLAIN.format("lambda z, y: F.mse_loss(z[:, 0], 5.0 * y).sqrt()")),
    "randomness-from-elsewhere": (
        "could not be shown",
        PLAIN.format("lambda z, y: F.cross_entropy(z + torch.tensor([random.SystemRandom().random(), 0]), y)"),
    ),
    "a-term-that-follows-the-world-size": (
        "could not be shown",
        PLAIN.format("lambda z, y: F.cross_entropy(z, y) + WORLD * z.square().mean()"),
    ),
    "no-single-rank": ("no step as one process", f"assert WORLD > 1\n{PLAIN.format('')}"),
    "another-model-for-one-rank": (
        "other parameters",
        "train(DDP(net(*[nn.Linear(16, 16) for _ in range(WORLD)])), batches(split_loader(rows())))",
    ),
    "weights-from-elsewhere": (
        "other weights",
        """
        model = net()
        model[0].bias.data += random.SystemRandom().random()
        train(DDP(model), batches(split_loader(rows())))
        """,
    ),
    "local-sgd": (
        "local SGD",
        """
        torch.manual_seed(0)
        model, loader = net(), split_loader(rows())
        optimizer = sgd(model)
        for epoch in range(3):
            train(model, loader, optimizer=optimizer)
            average(model.parameters())
        """,
    ),
}


@sweep
@pytest.mark.parametrize("job", UNCOMPARABLE)
def test_what_cannot_be_compared_is_no_finding(project, job):
    reason, body = UNCOMPARABLE[job]
    assert reason in why_not(project, body)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        pytest.param("", {}, id="no-training"),
        pytest.param(PLAIN.format(""), {"nodes": 1}, id="one-rank"),
        pytest.param(PLAIN.format("") + "\nsys.exit(RANK)", {}, id="a-failed-job"),
    ],
)
def test_nothing_to_compare_costs_no_run(project, body, options):
    run = checked(project, body, **options)
    assert run.result.check("gradients").verdict == "unknown" and not run.folder.variants.exists()


def test_no_sample_is_stored(project):
    body = """
        mark = lambda own: (torch.cat([torch.full((1,), 77 / 64), own[0][1:]]), own[1], "-".join("secret"))
        loader = split_loader([mark(each) for each in rows(256)])
        train(DDP(net()), ((x, y) for x, y, _ in loader))
    """
    run = checked(project, body).assert_passed()
    files = [each for each in run.folder.path.rglob("*") if each.is_file()]
    assert not [each for each in files if "draws" in each.name or b"draws:" in each.read_bytes()]
    for mark in (b"s-e-c-r-e-t", struct.pack("f", 77 / 64)):
        assert not [each for each in files if mark in each.read_bytes()]
