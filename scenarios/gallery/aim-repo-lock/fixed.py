"""The locking of an Aim repository as it once was, written out by hand."""

import time
from pathlib import Path

import torch.distributed as dist
from filelock import SoftFileLock

index = Path("repo/index.txt")


def set_up():
    if not index.exists():
        time.sleep(3)  # Creating the databases.
        index.touch()


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    set_up()
dist.barrier()

with SoftFileLock("repo/softlock", timeout=60), index.open("a") as runs:
    runs.write(f"run of task {dist.get_rank()}\n")
dist.destroy_process_group()
