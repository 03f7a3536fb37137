"""Two correct jobs that resume. A test plants a bug, or another style, by replacing some of their text."""

import textwrap

from support.training import training_job

_SAVE = """
RANK, WORLD = dist.get_rank(), dist.get_world_size()

def save(state, path="out/last.pt"):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    torch.save(state, path + ".part")
    os.replace(path + ".part", path)
"""
BY_EPOCH = (
    _SAVE
    + """
torch.manual_seed(0)
plain = net()
model = DDP(plain)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
loader = split_loader(rows())
first = 0
if os.path.exists("out/last.pt"):
    state = torch.load("out/last.pt")
    plain.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    first = state["epoch"] + 1
for epoch in range(first, 4):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    for x, y in loader:
        step(model, optimizer, x, y)
    scheduler.step()
    state = {"model": plain.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    if RANK == 0:
        save(state | {"epoch": epoch})
    dist.barrier()
"""
)
BY_STEP = (
    _SAVE
    + """
torch.manual_seed(0)
plain = net()
model = DDP(plain)
optimizer = sgd(model)
loader = split_loader(rows(128), 16 // WORLD)
done = 0
if os.path.exists("out/last.pt"):
    state = torch.load("out/last.pt")
    plain.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["done"]
for x, y in itertools.islice(batches(loader, 3), done, 20):
    step(model, optimizer, x, y)
    done += 1
    if done % 5 == 0 and RANK == 0:
        save({"model": plain.state_dict(), "optimizer": optimizer.state_dict(), "done": done})
dist.barrier()
"""
)
UNSEEDED = {"torch.manual_seed(0)": "torch.seed()"}


def changed(body, changes):
    for old, new in changes.items():
        assert old in body, old
        body = body.replace(old, new)
    return body


def resuming_job(project, body, changes=None, settings=True, **options):
    """On a shared disk, and with the check asked for, unless told otherwise."""
    options = {"shared": ["out"], "hang_after": 3, **options}
    body = changed(textwrap.dedent(body), changes or {})
    if settings is None:
        return training_job(project, body, set={"audit": {"clusters": False}}, **options)
    return training_job(project, body, set={"checks.resume": settings}, **options)


def resumes(project, *arguments, **options):
    """The summary of a job that passes, and the kinds of the run's notes."""
    run = resuming_job(project, *arguments, **options).assert_passed()
    return run.result.check("resume").summary, {note.kind for note in run.result.notes}
