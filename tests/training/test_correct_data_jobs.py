"""Correct ways to feed ranks, many of which look like duplicated data, a repeated order or a leak."""

import pytest
from support.training import REPLICAS, passes


def test_distributed_sampler_with_validation_after_each_epoch(project):
    body = """
        torch.manual_seed(RANK)
        train, held_out = random_split(rows(96), [64, 32], generator=torch.Generator().manual_seed(0))
        model = DDP(net())
        optimizer, loader = sgd(model), split_loader(train)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            fit(model, loader, optimizer)
            dist.all_reduce(evaluate(model, split_loader(held_out)))  # Shuffled alike each time, which is harmless.
    """
    passes(project, body, ranks_per_node=2)


@pytest.mark.parametrize(
    "sampler",
    [
        "RandomSampler(data, replacement=True, num_samples=64)",
        "WeightedRandomSampler(1.0 + 9 * data.tensors[1], 64)",
        "WeightedRandomSampler([100.0] * 4 + [1.0] * 60, 32)",
    ],
    ids=["replacement", "weighted", "heavily-weighted"],
)
def test_each_rank_draws_with_replacement(project, sampler):
    body = f"""
        torch.manual_seed(RANK)
        data, model = rows(), DDP(net())
        fit(model, batches(DataLoader(data, 8, sampler={sampler})))
    """
    passes(project, body)


def test_one_weighted_draw_is_dealt_out(project):
    body = """
        class Weighted(DistributedSampler):
            def __iter__(self):
                generator = torch.Generator().manual_seed(self.epoch)
                drawn = torch.multinomial(1.0 + 9 * data.tensors[1], self.total_size, True, generator=generator)
                return iter(drawn[self.rank :: self.num_replicas].tolist())

        data, model = rows(), DDP(net())
        fit(model, batches(DataLoader(data, 8, sampler=Weighted(data))))
    """
    passes(project, body)


@pytest.mark.parametrize("repeats", [2, 3, 8])
def test_repeated_augmentation(project, repeats):
    body = f"""
        class Repeated(torch.utils.data.Sampler):
            def set_epoch(self, epoch):
                self.epoch = epoch

            def __iter__(self):
                order = torch.randperm(64, generator=torch.Generator().manual_seed(self.epoch))
                return iter(order.repeat_interleave({repeats})[RANK::WORLD][: 64 // WORLD].tolist())

        torch.manual_seed(RANK)
        model = DDP(net())
        fit(model, batches(DataLoader(Augmented(rows()), 8, sampler=Repeated())))
    """
    passes(project, body)


@pytest.mark.parametrize(
    "output", ["model(whole.tensors[0])[own]", "model(prompts, whole.tensors[0][own])"], ids=["graph", "prompts"]
)
def test_an_input_that_never_changes_is_not_the_ranks_data(project, output):
    body = f"""
        class Scorer(nn.Sequential):
            def forward(self, first, samples=None):
                scores = super().forward(first)
                return scores if samples is None else super().forward(samples) + scores.mean(0)

        model, whole, prompts = DDP(Scorer(*net(nn.Dropout()))), rows(), rows(32, seed=2).tensors[0]
        optimizer = sgd(model)
        torch.manual_seed(RANK)
        for own in torch.arange(64)[RANK::WORLD].split(4):
            optimizer.zero_grad()
            F.cross_entropy({output}, whole.tensors[1][own]).backward()
            optimizer.step()
    """
    passes(project, body)


@pytest.mark.parametrize("distinct", [1, 4, 48])
def test_equal_rows(project, distinct):
    body = f"""
        data = TensorDataset(*rows({distinct})[torch.arange(96) % {distinct}])
        train, held_out = random_split(data, [64, 32], generator=torch.Generator().manual_seed(0))
        model = DDP(net())
        fit(model, batches(split_loader(train)))
        dist.all_reduce(evaluate(model, split_loader(held_out)))
    """
    passes(project, body)


def test_equal_rows_in_a_stream(project):
    body = """
        class Stream(IterableDataset):
            def __iter__(self):
                few, choices = rows(6), random.Random(0).choices(range(6), k=128)
                return (few[index] for index in choices[RANK::WORLD])

        model = DDP(net())
        fit(model, batches(DataLoader(Stream(), 8)))
    """
    passes(project, body)


@pytest.mark.parametrize("count", [5, 61])
def test_padding(project, count):
    body = f"""
        model = DDP(net())
        fit(model, batches(split_loader(rows({count})), epochs=3))
    """
    passes(project, body, ranks_per_node=2)


def test_drop_last(project):
    body = """
        data, model = rows(75), DDP(net())
        fit(model, batches(DataLoader(data, 8, sampler=DistributedSampler(data, drop_last=True), drop_last=True)))
    """
    passes(project, body)


@pytest.mark.parametrize("sampler", ["DistributedSampler(data, shuffle=False)", "range(RANK, 64, WORLD)"])
def test_an_order_that_is_not_meant_to_be_shuffled(project, sampler):
    body = f"""
        data, model = rows(), DDP(net())
        fit(model, itertools.chain(*[DataLoader(data, 8, sampler={sampler})] * 3))
    """
    passes(project, body)


def test_a_look_at_the_data_before_training(project):
    body = """
        loader = split_loader(rows())
        print(next(iter(loader))[0].shape, "mean", sum(x.mean() for x, _ in DataLoader(loader.dataset, 8)))
        model = DDP(net())
        evaluate(model, loader)
        fit(model, batches(loader))
    """
    passes(project, body)


def test_warming_up_on_a_dummy_batch(project):
    body = """
        model = DDP(net())
        for _ in range(3):
            model(torch.ones(8, 8)).sum().backward()
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


def test_every_rank_evaluates_all_rows_of_both_sets(project):
    body = """
        train, model = rows(), DDP(net())
        fit(model, batches(split_loader(train)))
        print(evaluate(model, DataLoader(rows(32, seed=2), 8)), evaluate(model, DataLoader(train, 8)))
    """
    passes(project, body)


def test_training_accuracy_on_rows_that_another_rank_trained_on(project):
    body = """
        train, model = rows(), DDP(net())
        fit(model, split_loader(train))
        dist.all_reduce(evaluate(model, DataLoader(train, 8, sampler=DistributedSampler(train, shuffle=False))))
    """
    passes(project, body)


def test_validation_that_forgets_no_grad(project):
    body = """
        model = DDP(net())
        optimizer, loader = sgd(model), split_loader(rows())
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            fit(model, loader, optimizer)
            print(sum(F.cross_entropy(model.module(x), y).item() for x, y in DataLoader(rows(32, seed=2), 8)))
    """
    passes(project, body)


def test_cross_validation(project):
    body = """
        data = rows(96)
        for fold in range(3):
            model = DDP(net())
            fit(model, batches(split_loader(Subset(data, [i for i in range(96) if i % 3 != fold]))))
            dist.all_reduce(evaluate(model, split_loader(Subset(data, range(fold, 96, 3)))))
    """
    passes(project, body)


def test_two_models_are_trained_in_turn_from_one_loader(project):
    body = """
        loader = split_loader(rows())
        for lr in (0.1, 0.01):
            model = DDP(net())
            fit(model, batches(loader), sgd(model, lr))
    """
    passes(project, body)


@pytest.mark.parametrize("seed", ["0", "RANK"])
def test_each_rank_holds_its_own_rows_under_the_same_indices(project, seed):
    body = f"""
        torch.manual_seed({seed})
        train, held_out = random_split(rows(48, seed=RANK), [32, 16])
        model = DDP(net())
        fit(model, batches(DataLoader(train, 8, shuffle=True)))
        dist.all_reduce(evaluate(model, DataLoader(held_out, 8)))
    """
    passes(project, body)


def test_a_dataset_that_ignores_its_index(project):
    body = """
        class Crops(Dataset):
            def __len__(self):
                return 32

            def __getitem__(self, index):
                return corpus[random.randrange(len(corpus))]

        random.seed(RANK)
        corpus, model = rows(4096), DDP(net())
        fit(model, batches(DataLoader(Crops(), 8)))
    """
    passes(project, body)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_split_by_rank_and_worker(project, workers):
    body = f"""
        class Stream(IterableDataset):
            def __iter__(self):
                worker = get_worker_info()
                number, count = (worker.id, worker.num_workers) if worker else (0, 1)
                return itertools.islice(rows(), RANK * count + number, None, WORLD * count)

        model = DDP(net())
        fit(model, batches(DataLoader(Stream(), 8, num_workers={workers})))
    """
    passes(project, body)


def test_an_endless_stream_that_each_rank_draws_from(project):
    body = """
        class Stream(IterableDataset):
            def __iter__(self):
                data, own = rows(), random.Random(RANK)
                while True:
                    yield data[own.randrange(64)]

        model = DDP(net())
        fit(model, itertools.islice(DataLoader(Stream(), 8), 24))
    """
    passes(project, body)


@pytest.mark.parametrize(
    "workers",
    [
        pytest.param("num_workers=2", id="fork"),
        pytest.param("num_workers=2, persistent_workers=True, prefetch_factor=4", id="persistent"),
        pytest.param(
            "num_workers=1, persistent_workers=True, multiprocessing_context='spawn'",
            id="spawn",
            marks=pytest.mark.sweep,  # Each worker imports torch afresh.
        ),
    ],
)
def test_workers(project, workers):
    body = f"""
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            model = DDP(net())
            fit(model, batches(split_loader(Augmented(rows()), {workers})))
            dist.destroy_process_group()
    """
    passes(project, body, joins=False)


def test_epochs_that_are_cut_short(project):
    body = """
        model = DDP(net())
        optimizer, loader = sgd(model), split_loader(rows(256), num_workers=1)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            fit(model, itertools.islice(loader, 3), optimizer)
    """
    passes(project, body)


def test_a_small_loader_is_cycled_beside_a_large_one(project):
    body = """
        model = DDP(net())
        pairs = zip(batches(split_loader(rows(128))), itertools.cycle(split_loader(rows(32, seed=2))))
        fit(model, ((torch.cat([x, u]), torch.cat([y, v])) for (x, y), (u, v) in pairs))
    """
    passes(project, body)


def test_records_of_several_lengths_in_buckets(project):
    body = """
        words = random.Random(0)
        records = [{"id": f"r{i}", "tokens": words.choices(range(1, 50), k=3 + i // 16)} for i in range(64)]

        def collate(batch):
            tokens = nn.utils.rnn.pad_sequence([torch.tensor(each["tokens"]) for each in batch], batch_first=True)
            return {"ids": [each["id"] for each in batch], "tokens": tokens, "labels": tokens[:, 0] % 2}

        model = DDP(nn.Sequential(nn.EmbeddingBag(50, 8), net()))
        optimizer = sgd(model)
        for epoch in range(2):
            buckets = [list(range(start, start + 8)) for start in range(0, 64, 8)]
            random.Random(epoch).shuffle(buckets)
            for batch in DataLoader(records, batch_sampler=buckets[RANK::WORLD], collate_fn=collate):
                step(model, optimizer, batch["tokens"], batch["labels"])
    """
    passes(project, body)


def test_no_loader_and_windows_drawn_with_replacement(project):
    body = """
        text = torch.randint(20, (200,), generator=torch.Generator().manual_seed(0))
        torch.manual_seed(1337 + RANK)
        model = DDP(nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, 20)))

        def draw(part, count):
            for _ in range(count):
                starts = torch.randint(len(part) - 8, (8,))
                yield torch.stack([part[i : i + 8] for i in starts]), part[starts + 8]

        fit(model, draw(text[:160], 24))
        if RANK == 0:
            print(evaluate(model.module, draw(text[:160], 4)), evaluate(model.module, draw(text[160:], 4)))
    """
    passes(project, body)


def test_no_loader_and_one_permutation_dealt_out(project):
    body = """
        torch.manual_seed(0)
        data, model = rows(), DDP(net())
        fit(model, (data[part] for _ in range(3) for part in torch.randperm(64)[RANK::WORLD].split(8)))
    """
    passes(project, body)


def test_no_loader_and_the_whole_shard_at_every_step(project):
    body = """
        model = DDP(net())
        fit(model, [rows()[RANK::WORLD]] * 8)
    """
    passes(project, body)


def test_every_rank_loads_the_global_batch_and_keeps_its_slice(project):
    body = """
        torch.manual_seed(0)
        model, loader = DDP(net()), DataLoader(rows(), 16, shuffle=True)
        fit(model, ((x.chunk(WORLD)[RANK], y.chunk(WORLD)[RANK]) for x, y in batches(loader)))
    """
    passes(project, body)


def test_rank_zero_loads_and_scatters(project):
    body = """
        def scattered():
            loaded = batches(DataLoader(rows(), 16, shuffle=True)) if RANK == 0 else None
            for _ in range(8):
                mine, parts = [None], list(zip(*(each.chunk(WORLD) for each in next(loaded)))) if loaded else None
                dist.scatter_object_list(mine, parts)
                yield mine[0]

        model = DDP(net())
        fit(model, scattered())
    """
    passes(project, body)


def test_inputs_that_are_the_same_on_every_rank_beside_the_samples(project):
    body = """
        class Field(nn.Module):
            def __init__(self):
                super().__init__()
                self.position, self.body = nn.Linear(1, 8), net()

            def forward(self, grid, x):
                return self.body(x + self.position(grid))

        model = DDP(Field())
        optimizer, grid = sgd(model), torch.linspace(0, 1, 8)[:, None]
        for x, y in batches(split_loader(rows())):
            step(lambda x: model(grid, x), optimizer, x, y)
    """
    passes(project, body)


def test_the_input_is_shared_and_each_rank_has_its_own_targets(project):
    """As on a graph, where every rank sees all nodes and takes the loss on some."""
    body = """
        (features, labels), model = rows().tensors, DDP(net())
        optimizer = sgd(model)
        for nodes in batches(split_loader(range(64))):
            step(lambda x: model(x)[nodes], optimizer, features, labels[nodes])
    """
    passes(project, body, judged=REPLICAS)


def test_several_steps_on_each_batch(project):
    body = """
        model = DDP(net())
        fit(model, (pair for pair in batches(split_loader(rows())) for _ in range(3)))
    """
    passes(project, body)


def test_a_contrastive_loss_over_the_gathered_batch(project):
    body = """
        from torch.distributed.nn.functional import all_gather

        encoder, model = DDP(nn.Linear(8, 4)), DDP(nn.Linear(8, 4))
        optimizer = sgd(nn.ModuleList([encoder, model]))
        for x, _ in batches(split_loader(rows())):
            keys = torch.cat(all_gather(encoder(x + 0.1 * torch.randn_like(x))))
            step(lambda x: model(x) @ keys.T, optimizer, x, torch.arange(8) + 8 * RANK)
    """
    passes(project, body)


@pytest.mark.parametrize("label", ["n % 2", "n // 2 % 2", "n // 64"])
def test_streams_whose_labels_follow_their_places(project, label):
    body = f"""
        class Stream(IterableDataset):
            def __iter__(self):
                return ((torch.randn(8), {label}) for n in range(128))

        torch.manual_seed(RANK)
        fit(DDP(net()), DataLoader(Stream(), 8))
    """
    passes(project, body)
