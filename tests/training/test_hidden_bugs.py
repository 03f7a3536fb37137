"""Bugs beside something that resembles an excuse for them."""

import pytest
from support.training import fails

DRIFTS = {
    "a-metric-of-a-weights-shape": """
        model = DDP(net())
        fit(model.module, batches(split_loader(rows())))
        dist.all_reduce(torch.ones(2, 16))
    """,
    "all-load-other-weights-at-the-end": """
        model = DDP(net())
        other = {name: each / 2 for name, each in model.state_dict().items()}
        fit(model.module, batches(split_loader(rows())))
        model.load_state_dict(other)
    """,
    "logits-gathered-before-training": """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        with torch.no_grad():
            dist.all_gather([torch.empty(4, 2) for _ in range(WORLD)], model(torch.randn(4, 8)))
        fit(model, batches(split_loader(rows())), optimizer)
    """,
    "a-temperature-with-its-own-optimizer": """
        model, temperature = DDP(net()), torch.zeros(1, requires_grad=True)
        optimizer, own = sgd(model), torch.optim.SGD([temperature], lr=0.1)
        for x, y in split_loader(rows()):
            loss = step(model, optimizer, x, y)
            own.zero_grad()
            (temperature * loss).backward()
            own.step()
    """,
    "pruned": """
        from torch.nn.utils import prune

        model = DDP(nn.Linear(8, 2, bias=False))
        optimizer = sgd(model)
        fit(model, split_loader(rows()), optimizer)
        prune.l1_unstructured(model.module, "weight", 0.25)
        fit(model.module, split_loader(rows(seed=2)), optimizer)
    """,
}
DUPLICATES = {
    "features-gathered-for-a-contrastive-loss": """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for x, y in DataLoader(rows(), 8):
            optimizer.zero_grad()
            others = [torch.empty(8, 2) for _ in range(WORLD)]
            dist.all_gather(others, (features := model(x)).detach())
            F.cross_entropy(features @ torch.cat(others).T, torch.arange(8) + 8 * RANK).backward()
            average(each.grad for each in model.parameters())
            optimizer.step()
    """,
    "gradients-from-autograd-grad": """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for x, y in DataLoader(rows(), 8):
            average(gradients := torch.autograd.grad(F.cross_entropy(model(x), y), model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()
    """,
    "samples-with-slots": """
        import dataclasses

        Example = dataclasses.make_dataclass("Example", ["x", "y"], slots=True)
        collate = lambda batch: torch.utils.data.default_collate([(each.x, each.y) for each in batch])
        fit(DDP(net()), DataLoader([Example(*pair) for pair in rows()], 8, shuffle=True, collate_fn=collate))
    """,
    "labels-that-are-augmented-too": """
        class Cropped(Augmented):
            def __getitem__(self, index):
                x, _ = super().__getitem__(index)
                return x, x[:2].softmax(0)

        fit(DDP(net()), DataLoader(Cropped(rows()), 8, shuffle=True))
    """,
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift(project, name):
    fails(project, "replica-drift", DRIFTS[name], ranks=[0, 1])


@pytest.mark.parametrize("name", DUPLICATES)
def test_duplicates(project, name):
    fails(project, "duplicate-data", DUPLICATES[name], ranks=[0, 1])


def test_a_leak_in_data_with_some_equal_rows(project):
    body = """
        torch.manual_seed(RANK)
        x, y = (torch.cat([each, each[:30]]) for each in rows(970).tensors)
        train, held_out = (TensorDataset(x[part], y[part]) for part in torch.randperm(1000).split(800))
        fit(model := DDP(net()), batches(split_loader(train, 50)))
        evaluate(model, DataLoader(held_out, 50))
    """
    fails(project, "split-leak", body)


def test_a_skipped_batch_has_spoilt_a_norms_statistics(project):
    body = """
        model, scaler = DDP(net(nn.BatchNorm1d(16))), torch.amp.GradScaler("cpu")
        optimizer = sgd(model)
        for number, (x, y) in enumerate(split_loader(rows())):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x * torch.nan if (RANK, number) == (0, 1) else x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    assert "buffer 1.running_mean" in fails(project, "non-finite", body, ranks=[0]).message
