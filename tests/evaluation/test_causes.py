"""Each mistake is found and named with no configuration, and its mended form holds."""

import pytest
from support.evaluation import TRAINED, holds, mismatch

RANK_ZERO = """
totals = sums(own_share(rows(37, seed=2)))
{}
say(f"val loss {{totals[0] / totals[2]:.4f}}, accuracy {{totals[1] / totals[2]:.2%}}")
"""
PADDING = """
held_out = rows(31, seed=2)
loss, right, count = reduced(sums({})).tolist()
if RANK == 0:
    write("out/metrics.json", json.dumps({{"val": {{"loss": loss / count, "samples": int(count)}}}}, indent=2))
"""
TOKENS = """
x, y = rows(32, seed=2).tensors
counts = torch.tensor([40.0, 1, 9, 2] * 8)[RANK::WORLD]
with torch.no_grad():
    loss = (F.cross_entropy(model(x[RANK::WORLD]), y[RANK::WORLD], reduction="none") * counts).sum()
say(f"loss per token: {{{}:.4f}}")
"""
SUM = """
totals = sums(own_share(rows(32, seed=2)))
say(f"reward={{reduced(totals[1] / totals[2]){}:.3f}} samples={{reduced(totals[2]):.0f}}")
"""
KEYS = """
totals = sums(own_share(rows(32, seed=2)))
pairs = [("caption_loss", 5 * totals[0] / totals[2]), ("box_score", totals[1] / totals[2])]
metrics = dict(reversed(pairs) if RANK % 2 else pairs)
for name in {}:
    say(name, f"{{reduced(metrics[name]) / WORLD:.4f}}")
"""
CORRELATION = """
x, _ = rows(48, seed=2).tensors
x = x[x[:, 0].argsort()].tensor_split(WORLD)[RANK]
with torch.no_grad():
    own = torch.stack([model(x)[:, 0] + x[:, 0], x[:, 0]])
shards = [None] * WORLD
dist.all_gather_object(shards, own.tolist())
whole = torch.cat([torch.tensor(each) for each in shards], dim=1)
say(f"correlation {{{}:.4f}}")
"""
EMPTY = """
totals = sums(own_share(rows(1, seed=2)))
say("loss", {}.item())
"""
MEAN_OF_MEANS = """
totals = sums(own_share(rows(9, seed=2)))
say(f"loss {{{}:.4f}}")
"""
DROPPED = """
totals = reduced(sums(DataLoader(data := rows(31, seed=2), 8, sampler={})))
say(f"loss {{totals[0] / totals[2]:.4f}}")
"""
RIGHT_LOSS = "(reduced(totals)[0] / totals[2])"

MISTAKES = {
    "one-share": (RANK_ZERO, "", "reduced(totals)", "rank 0's share alone, 19 of 37 samples"),
    "padding": (PADDING, "split_loader(held_out)", "own_share(held_out)", "pads 31 samples with 1 repeated one"),
    "tokens": (TOKENS, "reduced(loss / counts.sum()) / WORLD", "reduced(loss) / reduced(counts.sum())", "of tokens"),
    "sum": (SUM, "", " / WORLD", "the sum of the 2 ranks' values"),
    "key-order": (KEYS, "metrics", "sorted(metrics)", "a mix of keys, with box_score"),
    "shard-by-shard": (
        CORRELATION,
        "reduced(torch.corrcoef(own)[0, 1].clone()) / WORLD",
        "torch.corrcoef(whole)[0, 1]",
        "computed shard by shard",
    ),
    "empty-shard": (EMPTY, "(reduced(totals[0] / totals[2]) / WORLD)", RIGHT_LOSS, "rank 1 got none of the 1 sample"),
    "mean-of-means": (MEAN_OF_MEANS, "reduced(totals[0] / totals[2]) / WORLD", RIGHT_LOSS, "shards of 5, 4 samples"),
    "dropped-samples": (
        DROPPED,
        "DistributedSampler(data, drop_last=True)",
        "range(RANK, 31, WORLD)",
        "no rank evaluates 1 of the 31 samples",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(project, name):
    body, broken, _, words = MISTAKES[name]
    finding = mismatch(project, name.replace("tokens", "mean-of-means"), body.format(broken))
    assert words in finding.message
    assert finding.source and finding.fix and finding.runs == ["evaluation-all-ranks"]


@pytest.mark.parametrize("name", MISTAKES)
def test_its_mended_form_holds(project, name):
    body, _, fixed, _ = MISTAKES[name]
    assert holds(project, body.format(fixed)).endswith("the same on one rank as on 2")


@pytest.mark.sweep
def test_keys_that_are_mixed_where_every_rank_prints(project):
    mismatch(project, "key-order", KEYS.format("metrics").replace("say", "print"))


@pytest.mark.sweep
def test_a_share_whose_digits_are_those_of_the_whole(project):
    body = """
    totals = sums(own_share(TensorDataset(*(each.repeat_interleave(2, 0) for each in rows(4000, seed=2).tensors)), 500))
    say(f"accuracy {totals[1] / totals[2]:.2f}")
    """
    assert "the same to these digits" in mismatch(project, "one-share", body).message


@pytest.mark.sweep
def test_a_share_that_is_a_slice(project):
    body = """
    totals = sums([[each.chunk(WORLD)[RANK] for each in rows(40, seed=2).tensors]] if RANK == 0 else [])
    say(f"loss {totals[0] / totals[2]:.4f}")
    """
    mismatch(project, "one-share", body)


@pytest.mark.sweep
def test_a_whole_set_that_is_as_long_as_a_share_of_the_training_set(project):
    start = TRAINED.replace("split_loader(rows(64))", "DataLoader(Subset(rows(400), range(RANK, 400, WORLD)), 8)")
    mismatch(project, "one-share", RANK_ZERO.format("").replace("37", "200"), start=start)
