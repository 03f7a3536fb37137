"""Loops and loaders off the beaten path, each in a correct and a broken form."""

import pytest
from support.training import DATA, fails, passes, training_job

BATCHES_BY_INDEX = {
    "sampler": "DataLoader(data, None, sampler=torch.utils.data.BatchSampler(sampler, 8, False))",
    "getitems": "DataLoader(Columns(), 8, sampler=sampler, collate_fn=tuple)",
}


@pytest.mark.parametrize("way", BATCHES_BY_INDEX)
def test_a_dataset_that_is_asked_for_whole_batches(project, way):
    def body(sampler, epochs):
        return f"""
            class Columns(Dataset):
                def __len__(self):
                    return len(data)

                def __getitems__(self, indices):
                    return data[indices]

            torch.manual_seed(RANK)
            data, model = rows(), DDP(net())
            sampler, optimizer = {sampler}(data), sgd(model)
            for epoch in {epochs}:
                sampler.epoch = epoch
                fit(model, {BATCHES_BY_INDEX[way]}, optimizer)
        """

    summary = passes(project, body("DistributedSampler", "0, 1")).result.check("data").summary
    assert summary == "2 ranks trained 8 steps on 64 samples, none twice in an epoch"
    fails(project, "same-order", body("DistributedSampler", "0, 0"))
    fails(project, "duplicate-data", body("RandomSampler", "0, 1"))


def test_a_stream_of_whole_batches(project):
    body = """
        class Batches(IterableDataset):
            def __iter__(self):
                data, own = rows(128), torch.arange(128){}
                return (data[each] for each in own[torch.randperm(len(own))].split(8))

        torch.manual_seed(RANK)
        fit(DDP(net()), batches(DataLoader(Batches(), None)))
    """
    passes(project, body.format("[RANK::2]"))
    fails(project, "duplicate-data", body.format(""))


def test_a_reader_of_tokens_that_starts_over(project):
    body = """
        data, model = rows(128), DDP(net())
        starts = [*range(8 * RANK, 128, 16), *range({}, 128, 16)]
        fit(model, (data[start : start + 8] for start in starts))
    """
    passes(project, body.format("8 * RANK"))
    assert "beginning with step 9" in fails(project, "duplicate-data", body.format(0)).message


def test_two_models_take_turns_at_one_loader(project):
    body = """
        models, loader = [DDP(net()), DDP(net())], split_loader(rows())
        optimizers = [sgd(each) for each in models]
        for epoch in range(2):
            loader.sampler.set_epoch({})
            for model, optimizer in zip(models, optimizers):
                fit(model, loader, optimizer)
    """
    passes(project, body.format("epoch"))
    assert "in passes 1 and 3" in fails(project, "same-order", body.format(0)).message


def test_a_new_optimizer_for_each_pass(project):
    body = """
        model, loader = DDP(net()), split_loader(rows())
        first = copy.deepcopy(model.state_dict())
        for rate in 0.1, 0.01, 0.001:
            {}
            fit(model, loader, sgd(model, rate))
    """
    passes(project, body.format("model.load_state_dict(first)"))
    fails(project, "same-order", body.format(""))


def test_a_second_phase_that_counts_its_epochs_from_zero(project):
    body = """
        model, loader = DDP(net()), split_loader(rows())
        fit(model, batches(loader, epochs=1))
        fit(model, batches(loader, epochs=2))
    """
    passes(project, body)


def test_each_rank_holds_out_one_fold(project):
    body = """
        data, model = rows(96), net()
        order = torch.randperm(96, generator=torch.Generator().manual_seed({})).tolist()
        fold = order[RANK::3]
        fit(model, batches(DataLoader(Subset(data, sorted({{*order}} - {{*fold}})), 8, shuffle=True)))
        dist.all_reduce(evaluate(model, DataLoader(Subset(data, fold), 8)))
    """
    passes(project, body.format(0), judged=DATA, nodes=3)
    assert "replica-drift" in training_job(project, body.format("RANK"), nodes=3).kinds
