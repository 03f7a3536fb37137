"""Small training jobs under the check `gradients`."""

import textwrap

from support.training import training_job

TOOLS = """
import torch.distributed.nn.functional as across
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence

def sentences(count=96):
    numbers = torch.Generator().manual_seed(2)
    lengths = torch.randint(2, 12, (count,), generator=numbers).tolist()
    return [torch.randint(1, 20, (length,), generator=numbers) for length in lengths]

def padded(some):
    tokens = pad_sequence(some, batch_first=True)
    return tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)

def language_model():
    return nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.2), nn.Linear(8, 20))

def token_loss(model, x, y, reduction="mean"):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction=reduction)

def train(model, pairs, loss=F.cross_entropy, then=lambda: None, optimizer=None):
    optimizer = optimizer or sgd(model)
    for x, y in pairs:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        then()
        optimizer.step()

def gradients_of(model):
    return [each.grad for each in model.parameters()]
"""


def checked(project, body, **options):
    """Runs a job on two ranks, with the names of TOOLS too."""
    return training_job(project, TOOLS + textwrap.dedent(body), **{"check": ["gradients"], "skip": ["data"], **options})


def holds(project, body, notes=(), **options):
    """The check's summary, for a correct job."""
    run = checked(project, body, **options).assert_passed()
    assert [each.kind for each in run.result.notes if each.kind in ("summed-loss", "own-norm")] == list(notes)
    return run.result.check("gradients").summary


def mismatch(project, what, body, **options):
    run = checked(project, body, **options)
    assert [each.what for each in run.result.check("gradients").findings] == [[what]], repr(run)
    return run.result.check("gradients").findings[0]


def why_not(project, body, **options):
    """Why the job's step could not be compared. It has no finding."""
    run = checked(project, body, **options)
    run.unknown()
    assert run.result.check("gradients").reason_codes == ["nothing-compared"], repr(run)
    return run.result.check("gradients").reason
