"""A tensor in no module is one model on every rank, whenever the collector frees the optimizers that it had."""

from support.training import fails, passes

NEW_OPTIMIZER_EACH_EPOCH = """
    weights, loader, garbage = torch.zeros(8, requires_grad=True), split_loader(rows()), []
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # The frames of its imports keep the first one alive.
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        optimizer = torch.optim.SGD([weights], lr=0.1)
        for at, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            (x @ weights - y).square().mean().backward()
            {averaging}
            optimizer.step()
            if at == 1:
                garbage.clear()
        if dist.get_rank() == 1:
            garbage.append(optimizer)
        del optimizer
"""


def test_it_drifts_if_it_is_never_averaged(project):
    fails(project, "replica-drift", NEW_OPTIMIZER_EACH_EPOCH.format(averaging=""))


def test_it_agrees_if_its_gradient_is_averaged(project):
    passes(project, NEW_OPTIMIZER_EACH_EPOCH.format(averaging="average([weights.grad])"))


def test_one_that_the_job_has_dropped_is_freed_by_the_next_step(project):
    body = """
        import gc, weakref

        model = DDP(net())
        optimizer = sgd(model)
        scale = torch.ones(3, requires_grad=True)
        tuner = torch.optim.SGD([scale], lr=0.1)
        scale.sum().backward()
        tuner.step()
        dropped = weakref.ref(scale)
        del scale, tuner
        gc.collect()
        fit(model, batches(split_loader(rows())), optimizer)
        assert dropped() is None
    """
    passes(project, body)
