"""Batches that a job takes with gradients off are handed over too, and a reason says what differed."""

import pytest
from support.gradients import holds, mismatch, why_not

LOADER = """
    model, loader, held_out = DDP(net()), iter(split_loader(rows(128))), DataLoader(rows(seed=5), 16)
    optimizer = sgd(model)
    for _ in range(4):
        with torch.no_grad():
            for x, y in held_out if RANK == 0 else ():
                model.module(x)
        with {}:
            x, y = (each.clone() for each in next(loader))
        optimizer.zero_grad()
        (F.cross_entropy(model(x.clone()), y.clone()) / {}).backward()
        optimizer.step()
"""
LINES = """
    torch.manual_seed(RANK)
    model, data = DDP(net()), rows().tensors
    @torch.no_grad()
    def get_batch():
        at = torch.randint(64, (5,))
        return data[0][at], data[1][at]
    with torch.no_grad():
        for _ in range(3):
            model.module(get_batch()[0])
    optimizer, (x, y) = sgd(model), get_batch()
    for _ in range(4):
        with torch.set_grad_enabled(False):
            noise = torch.randn_like(x)
        loss = F.cross_entropy(model(x + noise), y)
        x, y = get_batch()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize("body", [LOADER.format("torch.no_grad()", 1), LINES], ids=["a-loader", "lines"])
def test_a_correct_job_passes(project, body):
    assert "in 3 steps" in holds(project, body)


def test_a_wrong_one_is_found(project):
    assert mismatch(project, "factor", LOADER.format("torch.no_grad()", "WORLD")).actual == 0.5


def test_the_reason_says_that_no_batch_was_handed_over(project):
    body = LOADER.format("torch.inference_mode()", 1).replace("held_out if RANK == 0 else ()", "()")
    assert "trained on its own samples, because the lab found no loader" in why_not(project, body)


def test_the_reason_gives_both_losses(project):
    loss = "lambda z, y: F.cross_entropy(z, y) + WORLD * z.square().mean()"
    reason = why_not(project, f"train(DDP(net()), batches(split_loader(rows())), {loss})")
    assert "% off" in reason and "where theirs averages" in reason and "DataLoader" not in reason
