"""Jobs that finish without an error, having fed their ranks the wrong data."""

import pytest
from support.training import fails


@pytest.mark.parametrize(
    ("seed", "loader"),
    [
        pytest.param("0", "DataLoader(rows(), 8)", id="in-order"),
        pytest.param("0", "DataLoader(rows(), 8, shuffle=True)", id="shuffled-alike"),
        pytest.param("RANK", "DataLoader(rows(), 8, shuffle=True)", id="shuffled-differently"),
        pytest.param("RANK", "DataLoader(Augmented(rows()), 8, shuffle=True)", id="augmented"),
        pytest.param("RANK", "DataLoader(Augmented(rows()), 8, num_workers=2)", id="augmented-in-workers"),
    ],
)
def test_no_sampler(project, seed, loader):
    body = f"""
        torch.manual_seed({seed})
        model = DDP(net())
        fit(model, batches({loader}))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


@pytest.mark.parametrize("data", ["rows(256)", "Augmented(rows(256))"], ids=["plain", "augmented"])
def test_the_sampler_is_given_the_local_rank(project, data):
    body = f"""
        data, model = {data}, DDP(net())
        sampler = DistributedSampler(data, num_replicas=WORLD, rank=LOCAL_RANK)
        fit(model, batches(DataLoader(data, 16, sampler=sampler)))
    """
    finding = fails(project, "duplicate-data", body, ranks_per_node=2)
    assert finding.ranks in ([0, 2], [0, 1, 2, 3])
    assert finding.source == project.line_of("rank=LOCAL_RANK")
    assert "128 of 256" in finding.message


@pytest.mark.parametrize("data", ["rows()", "Augmented(rows())"], ids=["plain", "augmented"])
def test_the_sampler_has_a_seed_for_each_rank(project, data):
    body = f"""
        data, model = {data}, DDP(net())
        sampler = DistributedSampler(data, seed=42 + RANK)
        fit(model, batches(DataLoader(data, 8, sampler=sampler)))
    """
    assert fails(project, "duplicate-data", body, ranks=[0, 1]).source == project.line_of("seed=42")


def test_each_rank_shuffles_by_itself_before_it_takes_its_share(project):
    body = """
        random.seed(RANK)
        samples = list(rows())
        random.shuffle(samples)
        model = DDP(net())
        fit(model, batches(DataLoader(samples[RANK::WORLD], 8, shuffle=True)))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


def test_a_weighted_sampler_has_one_seed_on_all_ranks(project):
    body = """
        torch.manual_seed(0)
        data, model = rows(), DDP(net())
        fit(model, batches(DataLoader(data, 8, sampler=WeightedRandomSampler(1.0 + data.tensors[1], 32))))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


@pytest.mark.parametrize("order", ["range(64)", "random.Random(RANK).sample(range(64), 64)"], ids=["alike", "shuffled"])
def test_a_stream_is_not_split_by_rank(project, order):
    body = f"""
        class Stream(IterableDataset):
            def __iter__(self):
                return (data[index] for index in {order})

        data, model = rows(), DDP(net())
        fit(model, batches(DataLoader(Stream(), 8)))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


@pytest.mark.parametrize("batch_size", [8, None], ids=["samples", "ready-batches"])
def test_a_stream_is_not_split_by_worker(project, batch_size):
    body = f"""
        class Stream(IterableDataset):
            def __iter__(self):
                x, y = rows()[RANK::WORLD]
                return zip(x, y) if {batch_size} else zip(x.split(8), y.split(8))

        model = DDP(net())
        fit(model, batches(DataLoader(Stream(), {batch_size}, num_workers=2)))
    """
    assert "worker" in fails(project, "duplicate-data", body).message


def test_workers_inherit_one_generator(project):
    body = """
        class Stream(IterableDataset):
            data, generator = rows(4096), np.random.default_rng(RANK)

            def __iter__(self):
                while True:
                    yield self.data[self.generator.integers(4096)]

        model = DDP(net())
        fit(model, itertools.islice(DataLoader(Stream(), 8, num_workers=2), 12))
    """
    assert "worker" in fails(project, "duplicate-data", body).message


@pytest.mark.parametrize(
    "batch", ["data[torch.randint(512, (8,))]", "(torch.randn(8, 8), torch.randint(2, (8,)))"], ids=["drawn", "made"]
)
def test_no_loader_and_one_seed_on_all_ranks(project, batch):
    body = f"""
        torch.manual_seed(1337)
        data, model = rows(512), DDP(net())
        fit(model, ({batch} for _ in range(12)))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


def test_no_sampler_under_a_hand_written_all_reduce(project):
    body = """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for x, y in batches(DataLoader(rows(), 8, shuffle=True)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            average(each.grad for each in model.parameters())
            optimizer.step()
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


@pytest.mark.parametrize(
    "wrapped",
    [
        pytest.param("fsdp.FullyShardedDataParallel(net(), device_id=torch.device('cpu'))", id="fsdp"),
        pytest.param("fsdp.fully_shard(net(), mesh=dist.init_device_mesh('cpu', (2,)))", id="fsdp2"),
        pytest.param("DDP(torch.compile(net(), backend='eager', fullgraph=True))", id="compiled"),
    ],
)
def test_no_sampler_under_other_wrappers(project, wrapped):
    body = f"""
        from torch.distributed import fsdp

        torch.manual_seed(0)
        fit({wrapped}, batches(DataLoader(rows(), 8, shuffle=True)))
    """
    fails(project, "duplicate-data", body, ranks=[0, 1])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        pytest.param("rows()", "batch_size=8, sampler=sampler", id="plain"),
        pytest.param("Augmented(rows())", "8, sampler=sampler, num_workers=1, persistent_workers=True", id="augmented"),
        pytest.param("rows()", "batch_sampler=torch.utils.data.BatchSampler(sampler, 8, True)", id="batch-sampler"),
    ],
)
def test_set_epoch_is_missing(project, data, options):
    body = f"""
        data, model = {data}, DDP(net())
        sampler = DistributedSampler(data)
        loader, optimizer = DataLoader(data, {options}), sgd(model)
        for epoch in range(3):
            fit(model, loader, optimizer)
    """
    assert fails(project, "same-order", body).source == project.line_of("sampler = ")


def test_a_new_sampler_is_made_for_each_epoch(project):
    body = """
        data, model = rows(), DDP(net())
        optimizer = sgd(model)
        for epoch in range(3):
            fit(model, DataLoader(data, 8, sampler=DistributedSampler(data)), optimizer)
            evaluate(model, DataLoader(rows(16, seed=2), 8))
    """
    fails(project, "same-order", body)


def test_the_seed_is_set_again_before_each_epoch(project):
    body = """
        model = DDP(net())
        loader, optimizer = DataLoader(rows(32, seed=RANK), 8, shuffle=True), sgd(model)
        for epoch in range(3):
            torch.manual_seed(RANK)
            fit(model, loader, optimizer)
    """
    fails(project, "same-order", body)


@pytest.mark.parametrize(
    "split",
    [
        pytest.param("random_split(data, [96, 32])", id="random-split"),
        pytest.param("random_split(Augmented(data), [96, 32])", id="augmented"),
        pytest.param("Subset(Augmented(data), order[:96].tolist()), Subset(data, order[96:].tolist())", id="subsets"),
        pytest.param("TensorDataset(*data[order[:96]]), TensorDataset(*data[order[96:]])", id="tensors"),
    ],
)
def test_each_rank_makes_its_own_split(project, split):
    """The ranks' training rows overlap too, but the split is the cause of both."""
    body = f"""
        torch.manual_seed(RANK)
        data, order, model = rows(128), torch.randperm(128), DDP(net())
        train, held_out = {split}
        fit(model, batches(split_loader(train)))
        dist.all_reduce(evaluate(model, split_loader(held_out)))
    """
    fails(project, "split-leak", body)


def test_an_unseeded_split_that_only_rank_zero_evaluates(project):
    body = """
        train, held_out = random_split(rows(256), [0.75, 0.25])
        model = DDP(net())
        fit(model, batches(split_loader(train, 32)))
        if RANK == 0:
            print(evaluate(model.module, DataLoader(held_out, 32)))
        dist.barrier()
    """
    assert fails(project, "split-leak", body).source == project.line_of("random_split")


def test_an_unseeded_split_evaluated_without_eval_mode(project):
    body = """
        train, held_out = random_split(rows(256), [0.75, 0.25])
        model = DDP(net())
        fit(model, batches(split_loader(train, 32)))
        with torch.set_grad_enabled(False):
            print([F.cross_entropy(model(x), y) for x, y in split_loader(held_out)])
    """
    fails(project, "split-leak", body)


def test_an_augmented_stream_is_not_split_by_rank(project):
    body = """
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(Augmented(rows(128)))

        torch.manual_seed(RANK)
        fit(DDP(net()), DataLoader(Stream(), 8))
    """
    assert "the same 128 samples" in fails(project, "duplicate-data", body, ranks=[0, 1]).message


def test_workers_of_a_dataset_that_ignores_its_index_inherit_one_generator(project):
    body = """
        class Random(Augmented):
            generator = np.random.default_rng(RANK)

            def __getitem__(self, index):
                return self.plain[self.generator.integers(len(self))]

        fit(DDP(net()), split_loader(Random(rows(256)), num_workers=2))
    """
    assert "2 workers" in fails(project, "duplicate-data", body).message
