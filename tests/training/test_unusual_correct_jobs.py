"""Correct jobs whose models or data are built in less usual ways."""

import pytest
from support.training import passes

MODELS = {
    "scripted": "fit(DDP(torch.jit.script(net())), batches(split_loader(rows())))",
    "lazy-head": """
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(8, 8), nn.LazyLinear(2), nn.LazyLinear(2)])
        optimizer = sgd(model)
        for head in model[1:]:
            for x, y in split_loader(rows(), 16) if head is model[1] else split_loader(rows(seed=2), 16):
                optimizer.zero_grad()
                F.cross_entropy(head(model[0](x)), y).backward()
                average(each.grad for each in model.parameters() if each.grad is not None)
                optimizer.step()
    """,
    "loaded-in-inference-mode": """
        model = DDP(net())
        fit(model, batches(split_loader(rows())))
        with torch.inference_mode():
            model.module.load_state_dict({k: v.double() for k, v in model.module.state_dict().items()}, assign=True)
            model.module(torch.ones(2, 8).double())
    """,
    "transformed": """
        model = DDP(net())
        fit(model, batches(split_loader(rows())))
        x = torch.ones(2, 8)
        for run in (
            torch.fx.symbolic_trace(model.module),
            torch.jit.trace(model.module, x),
            torch.export.export(model.module, (x,)).module(),
            torch.func.vmap(model.module),
        ):
            assert torch.allclose(run(x), model.module(x))
        copy.deepcopy(model.module).to("meta")(x.to("meta"))
    """,
    "diverging-copy": """
        model = net()
        fit(trial := copy.deepcopy(model), split_loader(rows(seed=2)), sgd(trial, lr=1e30))
        assert not all(each.isfinite().all() for each in trial.parameters())
        fit(DDP(model), batches(split_loader(rows())))
    """,
    "an-optimizer-for-each-parameter": """
        model = DDP(net(*(nn.Linear(16, 16) for _ in range(10))))
        optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]
        for x, y in split_loader(rows()):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    """,
}
DATA = {
    "new-shard-each-pass": """
        model = DDP(net())
        optimizer = sgd(model)
        for shard in range(3):
            fit(model, split_loader(rows(seed=shard)), optimizer)
    """,
    "two-tasks-from-one-line": """
        model, loaders = DDP(net()), [split_loader(rows(seed=task)) for task in range(2)]
        optimizer = sgd(model)
        for epoch, loader in itertools.product(range(2), loaders):
            loader.sampler.set_epoch(epoch)
            fit(model, loader, optimizer)
    """,
    "sorted-curriculum": """
        class EasyFirst(DistributedSampler):
            def __iter__(self):
                return iter(self.dataset.tensors[0].norm(dim=1).argsort().tolist()[self.rank :: self.num_replicas])

        data = rows()
        fit(DDP(net()), batches(DataLoader(data, 8, sampler=EasyFirst(data))))
    """,
    "made-up-by-class": """
        class MadeUp(Dataset):
            def __len__(self):
                return 64

            def __getitem__(self, index):
                return torch.randn(8) + index % 2, index % 2

        torch.manual_seed(RANK)
        fit(DDP(net()), batches(DataLoader(MadeUp(), 8)))
    """,
    "a-look-at-another-ranks-shard": """
        data, model = rows(128), DDP(net())
        fit(model, batches(DataLoader(Subset(data, range(64 * RANK, 64 * RANK + 64)), 8, shuffle=True)))
        if RANK == 0:
            evaluate(model.module, DataLoader(TensorDataset(*data[-32:]), 8))
    """,
    "samples-that-refer-to-their-corpus": """
        class Example:
            def __init__(self, pair, corpus):
                self.corpus, self.pair = corpus, pair

        corpus = []
        corpus += [Example(pair, corpus) for pair in rows(128)]
        collate = lambda batch: torch.utils.data.default_collate([each.pair for each in batch])
        fit(DDP(net()), batches(split_loader(corpus, collate_fn=collate)))
    """,
}


@pytest.mark.parametrize("name", [*MODELS, *DATA])
def test_it_passes(project, name):
    passes(project, (MODELS | DATA)[name])


def test_a_sweep_whose_rates_warm_up_from_zero(project):
    body = """
        model = net()
        optimizer = sgd(model)
        for number, (x, y) in enumerate(DataLoader(rows(), 8)):
            optimizer.param_groups[0]["lr"] = 0.01 * number * (RANK + 1)
            step(model, optimizer, x, y)
    """
    passes(project, body, judged=["data"])
