"""Correct training loops, many of which look like drifting replicas or weights that are not finite."""

import textwrap

import pytest
from support.training import REPLICAS, passes


def test_accumulation_with_no_sync(project):
    body = """
        model = DDP(net())
        optimizer = sgd(model)
        for number, (x, y) in enumerate(batches(split_loader(rows(), 4)), 1):
            with model.no_sync() if number % 4 else contextlib.nullcontext():
                (F.cross_entropy(model(x), y) / 4).backward()
            if number % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    """
    passes(project, body)


@pytest.mark.parametrize("fused", [False, True], ids=["skipped-by-the-scaler", "skipped-inside-a-fused-step"])
def test_a_loss_scalers_skipped_steps(project, fused):
    body = f"""
        model = DDP(net())
        optimizer = torch.optim.AdamW(model.parameters(), fused={fused})
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for x, y in batches(split_loader(rows()), epochs=4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        tell(skipped=22 - np.log2(scaler.get_scale()))
    """
    assert 0 < passes(project, body).facts(0)["skipped"] < 16


def test_all_ranks_skip_a_step_whose_gradients_are_nan(project):
    body = """
        data, model = rows(), DDP(net())
        data.tensors[0][5] = torch.nan
        optimizer = sgd(model)
        for x, y in batches(split_loader(data)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
    """
    passes(project, body)


def test_buffers_and_frozen_parameters_that_are_infinite_on_purpose(project):
    body = """
        class Bounded(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mask", torch.tensor([0.0] * 15 + [-torch.inf]))
                self.register_buffer("best_loss", torch.tensor(torch.nan))
                self.ceiling = nn.Parameter(torch.tensor(torch.inf), requires_grad=False)

            def forward(self, z):
                return (z + self.mask).softmax(1).minimum(self.ceiling)

        model = DDP(net(Bounded()))
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


@pytest.mark.parametrize("longer", [0, 1])
def test_join(project, longer):
    body = f"""
        from torch.distributed.algorithms.join import Join

        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(rows(40 if RANK == {longer} else 24, seed=RANK), 8, shuffle=True)
        for epoch in range(2):
            with Join([model]):
                fit(model, loader, optimizer)
        dist.all_reduce(evaluate(model, split_loader(rows(32, seed=9))))
    """
    passes(project, body)


def test_a_gan_with_two_optimizers(project):
    body = """
        torch.manual_seed(0)
        fixed_noise = torch.randn(8, 4)
        torch.manual_seed(1 + RANK)
        model, critic = DDP(nn.Linear(4, 8)), DDP(net())
        model_optimizer, critic_optimizer = torch.optim.Adam(model.parameters()), torch.optim.Adam(critic.parameters())
        real, fake = torch.ones(8).long(), torch.zeros(8).long()
        for number, (x, _) in enumerate(batches(split_loader(rows()))):
            made = model(torch.randn(8, 4)).detach()
            step(critic, critic_optimizer, torch.cat([x, made]), torch.cat([real, fake]))
            if number % 2:
                critic.requires_grad_(False)
                step(lambda z: critic.module(model(z)), model_optimizer, torch.randn(8, 4), real)
                critic.requires_grad_(True)
                with torch.no_grad():
                    print(model(fixed_noise).std())
    """
    passes(project, body)


def test_an_ema_copy_on_rank_zero(project):
    body = """
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

        model = DDP(net())
        optimizer, ema = sgd(model), AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        for x, y in batches(split_loader(rows())):
            step(model, optimizer, x, y)
            if RANK == 0:
                ema.update_parameters(model.module)
        if RANK == 0:
            print(evaluate(ema, DataLoader(rows(32, seed=2), 8)))
        dist.barrier()
    """
    passes(project, body)


def test_rank_zero_swaps_its_ema_in_to_evaluate_and_out_again(project):
    body = """
        model = DDP(net())
        optimizer, loader, ema = sgd(model), split_loader(rows()), copy.deepcopy(model.module.state_dict())
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            fit(model, loader, optimizer)
            if RANK == 0:
                own = copy.deepcopy(model.module.state_dict())
                ema = {name: value.lerp(own[name], 0.5) for name, value in ema.items()}
                model.module.load_state_dict(ema)
                print(evaluate(model.module, DataLoader(rows(32, seed=2), 8)))
                model.module.load_state_dict(own)
        dist.barrier()
    """
    passes(project, body)


def test_a_frozen_teacher(project):
    body = """
        torch.manual_seed(0)
        teacher = net(nn.BatchNorm1d(16)).requires_grad_(False)  # Left in training mode, so its statistics differ.
        model = DDP(net())
        fit(model, ((x, teacher(x).softmax(1)) for x, _ in batches(split_loader(rows()))))
    """
    passes(project, body)


@pytest.mark.parametrize("broadcast", [True, False])
def test_batch_norm(project, broadcast):
    body = f"""
        model = DDP(net(nn.BatchNorm1d(16), nn.Dropout(0.1)), broadcast_buffers={broadcast})
        fit(model, batches(split_loader(rows())))
        dist.all_reduce(evaluate(model, split_loader(rows(32, seed=2))))
    """
    passes(project, body)


@pytest.mark.parametrize(("is_synced", "broadcast"), [(True, False), (False, True)], ids=["reduced", "broadcast"])
def test_a_codebook_that_the_ranks_share(project, is_synced, broadcast):
    body = f"""
        model = DDP(net(Codebook({is_synced})), broadcast_buffers={broadcast})
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


def test_a_cache_in_a_buffer_that_follows_each_ranks_batch(project):
    body = """
        class Positions(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("table", torch.zeros(0, 1), persistent=False)

            def forward(self, z):
                if len(self.table) < len(z):
                    self.table = torch.arange(len(z)).sin()[:, None]
                return z + self.table[: len(z)]

        model = DDP(net(Positions()), broadcast_buffers=False)
        fit(model, batches(DataLoader(rows(32 + 8 * RANK, seed=RANK), 8 + 2 * RANK, shuffle=True)))
    """
    passes(project, body)


def test_ranks_use_different_branches(project):
    body = """
        class Tasks(nn.ModuleList):
            def forward(self, x):
                return self[RANK](x)

        model = DDP(Tasks([net(), net(), net()]), find_unused_parameters=True)
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


def test_a_new_head_is_wrapped_again(project):
    body = """
        torch.manual_seed(RANK)
        plain = net()
        fit(DDP(plain), batches(split_loader(rows())))
        plain.requires_grad_(False)[-1] = nn.Linear(16, 2)
        model = DDP(plain)
        fit(model, batches(split_loader(rows(seed=2))))
    """
    passes(project, body)


def test_every_rank_loads_the_best_checkpoint(project):
    body = """
        model = DDP(net())
        best = copy.deepcopy(model.state_dict())
        fit(model, batches(split_loader(rows())))
        model.load_state_dict(best)
        dist.all_reduce(evaluate(model, split_loader(rows(32, seed=2))))
    """
    passes(project, body)


def test_rank_zero_loads_the_best_checkpoint_and_tests_alone(project):
    body = """
        model = DDP(net())
        best = copy.deepcopy(model.state_dict())
        fit(model, batches(split_loader(rows())))
        dist.all_reduce(evaluate(model, split_loader(rows(32, seed=2))))
        if RANK == 0:
            model.load_state_dict(best)
            print(evaluate(model.module, DataLoader(rows(32, seed=3), 8)))
            torch.save(model.module.half().state_dict(), "model.pt")
        dist.barrier()
    """
    passes(project, body)


@pytest.mark.parametrize(
    "reduce",
    [
        "average(each.grad for each in model.parameters())",
        "average([flat := torch.cat([each.grad.flatten() for each in model.parameters()])]); unflatten(flat)",
        "[work.wait() for work in [dist.all_reduce(each.grad.data, async_op=True) for each in model.parameters()]]",
    ],
    ids=["one-by-one", "flattened", "async"],
)
def test_a_hand_written_all_reduce(project, reduce):
    body = f"""
        def unflatten(flat):
            for each, part in zip(model.parameters(), flat.split([each.numel() for each in model.parameters()])):
                each.grad.copy_(part.view_as(each))

        model = net()
        for each in model.parameters():
            dist.broadcast(each.data, 0)
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            {reduce}
            optimizer.step()
    """
    passes(project, body)


def test_only_rank_zero_steps_and_sends_the_weights(project):
    body = """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows())):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for each in model.parameters():
                dist.reduce(each.grad, 0)
            if RANK == 0:
                optimizer.step()
            for each in model.parameters():
                dist.broadcast(each.data, 0)
    """
    passes(project, body, judged=())


@pytest.mark.parametrize("period", [4, 5], ids=["ends-on-an-average", "ends-between-averages"])
def test_local_sgd(project, period):
    body = f"""
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        for number, (x, y) in enumerate(batches(split_loader(rows()), epochs=3), 1):
            step(model, optimizer, x, y)
            if number % {period} == 0:
                average(each.data for each in model.parameters())
    """
    passes(project, body, judged=REPLICAS)


def test_torchs_post_local_sgd(project):
    body = """
        from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        from torch.distributed.optim import PostLocalSGDOptimizer

        model = DDP(net())
        alone, _ = dist.new_subgroups(1)
        model.register_comm_hook(PostLocalSGDState(None, alone, start_localSGD_iter=2), post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(period=4, warmup_steps=2))
        fit(model, batches(split_loader(rows()), epochs=3), optimizer)
    """
    passes(project, body)


def test_an_outer_optimizer_averages_the_change_of_several_steps(project):
    body = """
        torch.manual_seed(0)
        model = net()
        shared = copy.deepcopy(model)
        inner, outer = torch.optim.AdamW(model.parameters()), sgd(shared, lr=0.7)
        for number, (x, y) in enumerate(batches(split_loader(rows()), epochs=3), 1):
            step(model, inner, x, y)
            if number % 4 == 0:
                for own, each in zip(model.parameters(), shared.parameters()):
                    each.grad = each.data - own.data
                average(each.grad for each in shared.parameters())
                outer.step()
                model.load_state_dict(shared.state_dict())
    """
    passes(project, body, judged=REPLICAS)


def test_compressed_gradients(project):
    body = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = DDP(net(), gradient_as_bucket_view=True, static_graph=True)
        model.register_comm_hook(None, fp16_compress_hook)
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


def test_half_precision_weights_with_a_master_copy(project):
    body = """
        model = DDP(net().bfloat16())
        masters = [each.detach().float().requires_grad_() for each in model.parameters()]
        optimizer = torch.optim.Adam(masters)
        for x, y in batches(split_loader(rows())):
            model.zero_grad()
            F.cross_entropy(model(x.bfloat16()), y).backward()
            for master, each in zip(masters, model.parameters()):
                master.grad = each.grad.float()
            optimizer.step()
            for master, each in zip(masters, model.parameters()):
                each.data.copy_(master)
    """
    passes(project, body, judged=REPLICAS)


@pytest.mark.parametrize(
    "fitted",
    [
        "for x in torch.randn(4, 3, 2, 8)[RANK]:\n    descend([z := x.clone().requires_grad_()], lambda: frozen(z))",
        "for x, _ in split_loader(rows()):\n    own = net()\n    descend(own.parameters(), lambda: own(x))",
    ],
    ids=["an-input", "a-model"],
)
def test_ranks_share_out_samples_and_fit_something_new_to_each(project, fitted):
    body = """
        torch.manual_seed(0)
        frozen = net().requires_grad_(False)

        def descend(tensors, output):
            optimizer = torch.optim.Adam(tensors)
            for _ in range(3):
                optimizer.zero_grad()
                output().square().mean().backward()
                optimizer.step()
    """
    run = passes(project, textwrap.dedent(body) + fitted, judged=())
    assert any("each rank trained a model of its own" in each.reason for each in run.result.not_checked)


@pytest.mark.parametrize("batch", [8, 7], ids=["even-batches", "a-short-last-batch"])
def test_an_optimizer_of_each_ranks_own_for_adversarial_inputs(project, batch):
    body = f"""
        model = DDP(net())
        optimizer = sgd(model)
        for x, y in batches(split_loader(rows(), {batch}), epochs=1):
            shift = nn.Parameter(torch.zeros_like(x))
            attack = torch.optim.SGD([shift], lr=0.1, maximize=True)
            F.cross_entropy(model.module(x + shift), y).backward(inputs=[shift])
            attack.step()
            step(model, optimizer, x + shift.detach(), y)
    """
    passes(project, body)


def test_a_step_with_a_closure_and_recomputed_activations(project):
    body = """
        from torch.utils.checkpoint import checkpoint

        class Recomputed(nn.Sequential):
            def forward(self, x):
                return checkpoint(self[0], x, use_reentrant=False)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            average([loss := loss.detach()])
            return loss

        model = DDP(Recomputed(net()))
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=2, line_search_fn="strong_wolfe")
        for x, y in batches(split_loader(rows())):
            optimizer.step(closure)
    """
    passes(project, body)


@pytest.mark.parametrize(
    "model",
    ["DDP(torch.compile(net(), backend='eager', fullgraph=True))", "torch.compile(DDP(net()), backend='eager')"],
    ids=["inside-ddp", "around-ddp"],
)
def test_a_compiled_model_is_compiled_once(project, model):
    body = f"""
        torch._dynamo.config.error_on_recompile = True
        model = {model}
        fit(model, batches(split_loader(rows())))
    """
    passes(project, body)


def test_a_compiled_function_that_calls_the_model(project):
    body = """
        torch.manual_seed(0)
        model = net()
        optimizer = sgd(model)
        loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="eager", fullgraph=True)
        for x, y in batches(split_loader(rows())):
            optimizer.zero_grad()
            loss_of(x, y).backward()
            average(each.grad for each in model.parameters())
            optimizer.step()
    """
    passes(project, body, judged=())


def test_a_watched_model_can_be_copied_pickled_and_scripted(project):
    body = """
        model = DDP(net())
        fit(model, batches(loader := split_loader(rows())))
        torch.save([model.module, loader.dataset, loader.sampler], f"whole{RANK}.pt")
        x = torch.ones(2, 8)
        loaded = torch.load(f"whole{RANK}.pt", weights_only=False)[0]
        for other in loaded, copy.deepcopy(model.module), torch.jit.script(loaded), torch.jit.trace(model.module, x):
            assert other(x).equal(model.module(x))
    """
    passes(project, body)


def test_each_rank_trains_a_model_of_its_own_for_an_ensemble(project):
    body = """
        torch.manual_seed(RANK)
        member = net(*[nn.Linear(16, 16) for _ in range(RANK)])
        fit(member, batches(DataLoader(rows(), 8, shuffle=True)))
        with torch.no_grad():
            average([member(rows(32, seed=2).tensors[0])])
    """
    passes(project, body, judged=())


def test_inference_alone(project):
    body = """
        torch.manual_seed(0)
        model = net()
        for _ in range(2):
            dist.all_reduce(evaluate(model, split_loader(rows())))
    """
    passes(project, body, judged=())
