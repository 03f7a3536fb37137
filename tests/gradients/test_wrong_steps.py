"""Each cause of `gradient-mismatch` is named, and the same job passes once it is mended."""

import pytest
from distlab import open_run
from support.gradients import checked, holds, mismatch

sweep = pytest.mark.sweep

BY_HAND = """
    torch.manual_seed(0)
    model = net()
    def reduce():
        {}
    train(model, batches(split_loader(rows())), then=reduce)
"""
TOKENS = """
    model = DDP(language_model())
    optimizer, loader = sgd(model), iter(split_loader(sentences(), 4, collate_fn=padded, num_workers={workers}))
    for _ in range(5):
        window = [next(loader) for _ in range(2)]
        count = sum((y != -100).sum() for _, y in window).float()
        {reduce}
        optimizer.zero_grad()
        for x, y in window:
            (token_loss(model, x, y, "sum") / count).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
"""
SHARDED = """
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    torch.manual_seed(0)
    model = {}
    train(model, batches(split_loader(rows())), then=lambda: {})
"""
FSDP = "FSDP(net(), device_id=torch.device('cpu'), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), use_orig_params={})"
FSDP2 = "fully_shard(net(), mesh=init_device_mesh('cpu', (WORLD,)))"
CLIP_OWN = """
    def clip(gradients):
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        for each in gradients:
            each.mul_(min(1, 0.05 / norm))
"""


def test_a_sum_over_the_ranks(project):
    finding = mismatch(project, "factor", BY_HAND.format("for each in gradients_of(model): dist.all_reduce(each)"))
    assert finding.message == "the gradient on 2 ranks is 2 times one process's on the same samples"
    assert (finding.actual, finding.source) == (2, project.line_of(".backward()"))


def test_dividing_although_ddp_averages(project):
    body = "train(DDP(net()), batches(split_loader(rows())), lambda *pair: F.cross_entropy(*pair) / WORLD)"
    assert "is 1/2 of one process's" in mismatch(project, "factor", body).message


@sweep
def test_a_factor_that_clipping_hides(project):
    reduce = "[dist.all_reduce(each) for each in gradients_of(model)]; clip_grad_norm_(model.parameters(), 0.01)"
    assert mismatch(project, "factor", BY_HAND.format(reduce)).message.endswith("before clipping")


@sweep
def test_a_sum_over_the_global_batch_size_that_ddp_averages(project):
    body = """
        loss = lambda *pair: F.cross_entropy(*pair, reduction="sum") / 16
        train(DDP(net()), batches(split_loader(rows(), 16 // WORLD)), loss)
    """
    assert mismatch(project, "factor", body).actual == 0.5


def test_ranks_that_divide_by_their_own_tokens(project):
    run = checked(project, TOKENS.format(workers=0, reduce=""))
    finding = run.only("gradient-mismatch", [0, 1])
    assert finding.what == ["counts"] and "weigh 50%, 50%, and should weigh" in finding.message
    assert finding.source == project.line_of("/ count")
    assert run.result.check("gradients").side_by_side[0].rows[0].differs
    assert open_run(run.folder.path).judge().findings == [finding]


def test_ranks_that_divide_by_the_tokens_of_all(project):
    summary = holds(project, TOKENS.format(workers=1, reduce="average([count])"))
    assert summary == "the gradients on 2 ranks are one process's on the same samples in 3 steps"


@sweep
def test_a_mean_over_each_batch_of_an_accumulation(project):
    body = """
        model = DDP(language_model())
        optimizer = sgd(model)
        for number, (x, y) in enumerate(batches(split_loader(sentences(), 4, collate_fn=padded)), 1):
            (token_loss(model, x, y) / 2).backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
    mismatch(project, "counts", body)


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param(
            "((torch.randn(4 + 8 * RANK, 8), torch.randint(2, (4 + 8 * RANK,))) for _ in range(9))", id="drawn"
        ),
        pytest.param("zip(x.split(4 + 8 * RANK)[:4], y.split(4 + 8 * RANK))", id="split", marks=sweep),
        pytest.param("[rows(4 + 8 * RANK, seed=RANK).tensors] * 4", id="one-batch-throughout", marks=sweep),
    ],
)
def test_batches_of_unequal_size_with_no_loader(project, pairs):
    body = f"x, y = rows(seed=RANK).tensors\ntrain(DDP(net()), {pairs})"
    assert "should weigh 25%, 75%" in mismatch(project, "counts", body).message


@pytest.mark.parametrize(
    ("model", "clip"),
    [
        pytest.param(FSDP.format(False), "clip_grad_norm_(model.parameters(), 0.05)", id="fsdp"),
        pytest.param(FSDP.format(True), "clip_grad_norm_(model.parameters(), 0.05)", id="own-parameters", marks=sweep),
        pytest.param(FSDP2, "clip([each.to_local() for each in gradients_of(model)])", id="fsdp2", marks=sweep),
    ],
)
def test_clipping_by_a_shards_norm(project, model, clip):
    assert "norm of its own shard" in mismatch(project, "clipping", CLIP_OWN + SHARDED.format(model, clip)).message


@pytest.mark.parametrize(
    ("model", "clip"),
    [
        pytest.param(FSDP.format(False), "model.clip_grad_norm_(0.05)", id="fsdp", marks=sweep),
        pytest.param(FSDP.format(True), "model.clip_grad_norm_(0.05)", id="own-parameters", marks=sweep),
        pytest.param(FSDP2, "clip_grad_norm_(model.parameters(), 0.05)", id="fsdp2"),
    ],
)
def test_clipping_by_the_norm_of_all_shards(project, model, clip):
    holds(project, SHARDED.format(model, clip))


@sweep
def test_a_shards_norm_that_stays_under_the_limit_is_a_note(project):
    holds(project, SHARDED.format(FSDP.format(False), "clip_grad_norm_(model.parameters(), 5)"), notes=["own-norm"])


@sweep
@pytest.mark.parametrize("clip", ["clip_grad_norm_(model.parameters(), 0.05)", "clip(gradients_of(model))"])
def test_clipping_before_the_average(project, clip):
    finding = mismatch(project, "clipping", CLIP_OWN + BY_HAND.format(f"{clip}; average(gradients_of(model))"))
    assert "its own gradient, before the average" in finding.message


@sweep
def test_clipping_the_sum_before_it_is_divided(project):
    reduce = """own = gradients_of(model)
        [dist.all_reduce(each) for each in own]
        clip_grad_norm_(model.parameters(), 0.05)
        [each.div_(WORLD) for each in own]"""
    assert "2 times the average" in mismatch(project, "clipping", BY_HAND.format(reduce)).message


def test_one_parameter_that_is_summed(project):
    reduce = "average(gradients_of(model)[:-1]); dist.all_reduce(model[-1].bias.grad)"
    assert "the gradient of 2.bias is 2 times" in mismatch(project, "parameters", BY_HAND.format(reduce)).message


@sweep
def test_parameters_that_are_not_averaged(project):
    finding = mismatch(project, "parameters", BY_HAND.format("average(gradients_of(model)[:2])"))
    assert "different gradients for 2.weight, 2.bias" in finding.message


@sweep
def test_a_reduction_that_is_no_sum(project):
    reduce = "for each in gradients_of(model): dist.all_reduce(each, dist.ReduceOp.MAX)"
    assert "all 4 parameters differs" in mismatch(project, "parameters", BY_HAND.format(reduce)).message


GATHERED = """
    def loss(z, y):
        def gather(own):
            {}
        everyone = torch.cat(gather(z))
        return (everyone @ everyone.T).logsumexp(1).mean()
    train(DDP(net()), batches(split_loader(rows())), loss)
"""


@sweep
def test_outputs_that_are_gathered_without_their_gradients(project):
    gather = "parts = [torch.zeros_like(own) for _ in range(WORLD)]; dist.all_gather(parts, own); parts[RANK] = own"
    assert mismatch(project, "factor", GATHERED.format(f"{gather}; return parts")).actual == 0.5


@sweep
def test_outputs_that_are_gathered_with_their_gradients(project):
    holds(project, GATHERED.format("return across.all_gather(own)"))


OWN_ROWS_AGAINST_ALL = """
    def loss(z, y):
        def gather(own):
            {}
        scores = 5 * z @ torch.cat(gather(z.flip(1))).T
        return F.cross_entropy(scores, torch.arange(len(z)) + RANK * len(z))
    train(DDP(net()), batches(split_loader(rows())), loss)
"""


def test_negatives_that_are_gathered_without_their_gradients(project):
    gather = "parts = [torch.zeros_like(own) for _ in range(WORLD)]; dist.all_gather(parts, own); parts[RANK] = own"
    finding = mismatch(project, "gathering", OWN_ROWS_AGAINST_ALL.format(f"{gather}; return parts"))
    assert "the loss on 2 ranks is one process's, yet" in finding.message


@sweep
@pytest.mark.parametrize("own", ["own", "own.detach()"])
def test_negatives_that_are_gathered_as_one_process_has_them(project, own):
    holds(project, OWN_ROWS_AGAINST_ALL.format(f"return across.all_gather({own})"))


def test_a_sum_over_the_ranks_of_losses_that_are_divided_by_a_written_batch_size(project):
    body = BY_HAND.format("for each in gradients_of(model): dist.all_reduce(each)")
    body = body.replace("then=", "lambda *pair: F.cross_entropy(*pair, reduction='sum') / 8, then=")
    assert mismatch(project, "factor", body).actual == 2


def test_a_rank_whose_batch_has_no_label_is_no_factor(project):
    body = """
    data = rows()
    data.tensors[1][1::2] = -100
    def loss(z, y):
        return F.cross_entropy(z, y, reduction="sum") / (y >= 0).sum().clamp(min=1)
    train(DDP(net()), DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False)), loss)
    """
    assert "weigh 50%, 50%, and should weigh 100%, 0%" in mismatch(project, "counts", body).message
