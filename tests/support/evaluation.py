"""Small jobs that train, evaluate and publish, run with the check `evaluation` and no settings."""

import textwrap

from support.training import training_job

TRAINED = """
torch.manual_seed(RANK)
model = DDP(net(nn.Dropout(0.2), nn.BatchNorm1d(16)))
fit(model, batches(split_loader(rows(64)), epochs=1))
model = model.module.eval()


def own_share(dataset, batch_size=8):
    return DataLoader(Subset(dataset, range(RANK, len(dataset), WORLD)), batch_size)


@torch.no_grad()
def sums(pairs):
    "The loss, the right answers and the samples."
    totals = torch.zeros(3, dtype=torch.float64)
    for x, y in pairs:
        logits = model(x)
        totals += torch.tensor([F.cross_entropy(logits, y, reduction="sum"), (logits.argmax(1) == y).sum(), len(y)])
    return totals


def reduced(tensor):
    dist.all_reduce(tensor)
    return tensor


def say(*words):
    if RANK == 0:
        print(*words)

"""


def evaluating_job(project, body, start=TRAINED, **options):
    """As an audit runs it: with nothing to look at, the check is no part of the verdict."""
    options = {"check": ["evaluation"], **options}
    return training_job(project, start + textwrap.dedent(body).lstrip("\n"), **options)


def holds(project, body, **options):
    """The summary of a correct job's check."""
    return evaluating_job(project, body, **options).assert_passed().result.check("evaluation").summary


def mismatch(project, cause, body, **options):
    """The one finding of a job with one mistake."""
    run = evaluating_job(project, body, **options)
    finding = run.only("metric-mismatch")
    assert [each.what for each in run.result.findings] == [[cause]], repr(run)
    return finding


def not_checked(project, body, **options):
    """Why a job's results were not compared, and the other runs that this took."""
    run = evaluating_job(project, body, **options)
    return run.unknown(), sorted(each.name for each in run.folder.variants.glob("*"))
