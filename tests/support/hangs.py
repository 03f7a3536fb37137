"""Jobs that are stuck, and jobs that only look it."""

DEADLOCK = """
dist.init_process_group("gloo")
dist.barrier()
print("parting")
if RANK == 2:
    dist.recv(torch.ones(1), 0)
else:
    dist.barrier()  # the others
"""

_SLOW = """
def batches():
    class Slow(torch.utils.data.Dataset):
        __len__ = lambda self: 1
        __getitem__ = lambda self, index: time.sleep(3) or index

    return torch.utils.data.DataLoader(Slow(), num_workers=1)

def compute():
    until = time.monotonic() + 3
    while time.monotonic() < until:
        torch.ones(200, 200) @ torch.ones(200, 200)

class SlowBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, value: value.clone())
    backward = staticmethod(lambda context, gradient: time.sleep(3) or gradient)

dist.init_process_group("gloo")
if RANK == 0:
    {}
dist.barrier()
"""
SLOW_JOBS = {
    "sleeps": _SLOW.format("time.sleep(3)"),
    "computes": _SLOW.format("compute()"),
    "loads": _SLOW.format("list(batches())"),
    "is slow in backward": _SLOW.format("SlowBackward.apply(torch.ones(1, requires_grad=True)).backward()"),
}
"""In each, rank 0 keeps the others waiting for three times HANG_AFTER."""
HANG_AFTER = 1
