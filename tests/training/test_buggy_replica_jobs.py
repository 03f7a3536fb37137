"""Jobs that finish without an error, with models that differ between ranks or are not finite."""

import pytest
from support.training import fails, training_job


def drifts(project, body, **options):
    finding = fails(project, "replica-drift", body, **options)
    assert finding.source and not finding.is_in_a_library, finding
    return finding


@pytest.mark.parametrize("seed", ["0", "RANK"])
def test_the_model_is_never_wrapped(project, seed):
    body = f"""
        torch.manual_seed({seed})
        model = net()
        fit(model, batches(split_loader(rows())))
    """
    drifts(project, body)


@pytest.mark.parametrize("loader", ["split_loader(rows())", "[(torch.randn(8, 8), torch.arange(8) % 2)] * 4"])
def test_one_model_after_another_is_never_wrapped(project, loader):
    body = f"""
        torch.manual_seed(RANK)
        for _ in range(3):
            fit(net(), {loader})
    """
    assert "replica-drift" in {each.kind for each in training_job(project, body).result.findings}


def test_a_bare_tensor_gets_a_new_optimizer_each_epoch_and_is_never_averaged(project):
    body = """
        weights, loader = torch.zeros(8, requires_grad=True), split_loader(rows())
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            optimizer = torch.optim.SGD([weights], lr=0.1)
            for x, y in loader:
                optimizer.zero_grad()
                (x @ weights - y).square().mean().backward()
                optimizer.step()
    """
    drifts(project, body)


def test_only_the_loss_is_averaged(project):
    body = """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            average([torch.tensor(step(model, optimizer, x, y))])
    """
    drifts(project, body)


@pytest.mark.parametrize("forward", ["model.module", "model.module.forward"])
def test_the_wrapper_is_bypassed(project, forward):
    body = f"""
        model = DDP(net())
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            step({forward}, optimizer, x, y)
    """
    drifts(project, body)


def test_the_last_steps_of_an_epoch_are_taken_under_no_sync(project):
    body = """
        model = DDP(net())
        optimizer, loader = sgd(model), split_loader(rows(80))
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for number, (x, y) in enumerate(loader, 1):
                with model.no_sync() if number % 2 else contextlib.nullcontext():
                    F.cross_entropy(model(x), y).backward()
                if number % 2 == 0 or number == len(loader):
                    optimizer.step()
                    optimizer.zero_grad()
    """
    drifts(project, body)


def test_a_head_is_added_after_wrapping(project):
    body = """
        torch.manual_seed(0)
        model = DDP(net())
        model.module.add_module("head", nn.Linear(2, 2))
        fit(model, batches(split_loader(rows())))
    """
    finding = drifts(project, body)
    assert "head." in " ".join([finding.message, *finding.evidence])


def test_a_layer_is_unfrozen_after_wrapping(project):
    body = """
        plain = net()
        plain[0].requires_grad_(False)
        model = DDP(plain)
        optimizer, loader = sgd(model), split_loader(rows())
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            plain[0].requires_grad_(epoch > 0)
            fit(model, loader, optimizer)
    """
    drifts(project, body)


def test_a_learned_temperature_is_outside_the_wrapper(project):
    body = """
        model, temperature = DDP(net()), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
        for x, y in batches(split_loader(rows())):
            step(lambda x: model(x) / temperature, optimizer, x, y)
    """
    drifts(project, body)


def test_one_of_two_models_is_not_wrapped(project):
    body = """
        torch.manual_seed(0)
        encoder, model = DDP(nn.Linear(8, 8)), net()
        optimizers = sgd(encoder), sgd(model)
        for x, y in batches(split_loader(rows())):
            F.cross_entropy(model(encoder(x)), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """
    drifts(project, body)


def test_a_codebook_is_learned_from_each_ranks_own_batch(project):
    body = """
        model = DDP(net(Codebook(is_synced=False)), broadcast_buffers=False)
        fit(model, batches(split_loader(rows())))
    """
    finding = drifts(project, body)
    assert "codes" in " ".join([finding.message, *finding.evidence])


@pytest.mark.parametrize("tested", ["model", "model.module"])
def test_one_rank_loads_the_best_checkpoint_before_a_distributed_test(project, tested):
    body = f"""
        model = DDP(net())
        if RANK == 0:
            torch.save(model.state_dict(), "best.pt")
        fit(model, batches(split_loader(rows())))
        if RANK == 0:
            model.load_state_dict(torch.load("best.pt"))
        dist.all_reduce(evaluate({tested}, split_loader(rows(32, seed=2))))
    """
    drifts(project, body)


def test_one_rank_resumes_after_wrapping(project):
    body = """
        model = DDP(net())
        if RANK == 0:
            model.module.load_state_dict(net().state_dict())
        fit(model, batches(split_loader(rows())))
    """
    drifts(project, body)


def test_only_rank_zero_steps_the_scheduler(project):
    body = """
        model = DDP(net())
        optimizer, loader = sgd(model), split_loader(rows())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            fit(model, loader, optimizer)
            if RANK == 0:
                scheduler.step()
    """
    drifts(project, body)


def test_one_rank_of_four_has_another_learning_rate(project):
    body = """
        model = DDP(net())
        fit(model, batches(split_loader(rows())), sgd(model, lr=0.11 if RANK == 2 else 0.1))
    """
    assert 2 in drifts(project, body, ranks_per_node=2).ranks


def test_one_rank_skips_a_step_by_its_own_loss(project):
    body = """
        data, model = rows(), DDP(net())
        data.tensors[0][5] *= 1000
        optimizer = sgd(model, lr=0.001)
        for x, _ in batches(split_loader(data)):
            optimizer.zero_grad()
            (loss := model(x).abs().mean()).backward()
            if loss < 5:
                optimizer.step()
    """
    drifts(project, body)


@pytest.mark.parametrize(
    ("seed", "reduced"),
    [("RANK", "model.parameters()"), ("0", "model[-1].parameters()")],
    ids=["no-first-broadcast", "one-layer-only"],
)
def test_a_hand_written_all_reduce_is_incomplete(project, seed, reduced):
    body = f"""
        torch.manual_seed({seed})
        model = net()
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            average(each.grad for each in {reduced})
            optimizer.step()
    """
    drifts(project, body)


def test_the_copies_of_hsdp_start_from_different_seeds(project):
    body = """
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(RANK)
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        fit(fully_shard(net(), mesh=mesh), batches(split_loader(rows())))
    """
    drifts(project, body, ranks_per_node=2)


@pytest.mark.parametrize(
    "wrapped",
    [
        pytest.param("DDP(net())", id="ddp"),
        pytest.param("fsdp.FullyShardedDataParallel(net(), device_id=torch.device('cpu'))", id="fsdp"),
        pytest.param("fsdp.fully_shard(net(), mesh=dist.init_device_mesh('cpu', (2,)))", id="fsdp2"),
    ],
)
def test_nan_in_one_ranks_batch(project, wrapped):
    body = f"""
        from torch.distributed import fsdp

        torch.manual_seed(0)
        data, model = rows(), {wrapped}
        data.tensors[0][41, 0] = torch.nan  # In the third batch of rank 1.
        fit(model, batches(DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))))
    """
    assert "step 3" in fails(project, "non-finite", body, ranks=[1]).message


def test_one_rank_of_four_divides_by_no_labels_in_the_last_step(project):
    body = """
        model = DDP(net())
        optimizer = sgd(model)
        for number, (x, y) in enumerate(batches(split_loader(rows())), 1):
            known = torch.full((8,), float((RANK, number) != (2, 4)))
            optimizer.zero_grad()
            ((F.cross_entropy(model(x), y, reduction="none") * known).sum() / known.sum()).backward()
            optimizer.step()
    """
    fails(project, "non-finite", body, ranks=[2], ranks_per_node=2)


def test_a_finite_loss_has_a_gradient_that_is_not(project):
    body = """
        model = DDP(net())
        optimizer = sgd(model)
        for x, _ in batches(split_loader(rows())):
            optimizer.zero_grad()
            z = model(x)
            (z[:, None] - z).square().sum(2).sqrt().mean().backward()  # Each row's distance from itself is zero.
            optimizer.step()
    """
    fails(project, "non-finite", body)


def test_training_diverges(project):
    body = """
        model = DDP(nn.Linear(8, 1))
        optimizer = sgd(model, lr=1e6)
        for x, y in batches(split_loader(rows()), epochs=3):
            optimizer.zero_grad()
            F.mse_loss(model(x)[:, 0], y.float()).backward()
            optimizer.step()
    """
    fails(project, "non-finite", body)


def test_adam_in_half_precision_divides_by_zero(project):
    """Losses and gradients are finite until the step itself spoils the weights."""
    body = """
        model = DDP(nn.Sequential(nn.Embedding(100, 8), net()).half())
        fit(model, [(torch.arange(8) + 8 * RANK, torch.arange(8) % 2)], torch.optim.Adam(model.parameters()))
    """
    fails(project, "non-finite", body)
