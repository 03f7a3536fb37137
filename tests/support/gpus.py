"""Jobs on CUDA and NCCL, and enough GPUs for them on a machine that has one."""

import itertools
import os
import shlex
import textwrap

from distlab.base.caller import Caller
from distlab.runtimes import nvidia
from support.training import training_job

MOST_NODES = 3
JOIN = """
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl")
"""
_ON_THE_GPU = """
def moved(pairs):
    return ((x.cuda(non_blocking=True), y.cuda(non_blocking=True)) for x, y in pairs)

def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)
"""


def have_a_gpu_for_each_node(folder, monkeypatch):
    """Where there are too few, a stand-in nvidia-smi lists them again.

    NCCL refuses two ranks on one GPU only within a host, and it takes each node for a host of its own.
    """
    caller = Caller.now()
    assert nvidia.local_gpus(caller), "these tests need an NVIDIA GPU and nvidia-smi"
    present = nvidia.parse_report(nvidia._ask(caller.which("nvidia-smi")))
    if len(present) >= MOST_NODES:
        return
    listed = "".join(
        f"<gpu><product_name>{gpu.model}</product_name><uuid>{gpu.uuid}</uuid><minor_number>{minor}</minor_number></gpu>"
        for gpu, minor in itertools.islice(itertools.cycle(present), MOST_NODES)
    )
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho {shlex.quote(f'<nvidia_smi_log>{listed}</nvidia_smi_log>')}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def cuda_job(project, body, joins=True, **options):
    """A training job whose ranks have each taken a GPU and joined NCCL, unless `joins` is off."""
    body = textwrap.dedent(body)
    body = f"{JOIN}{body}\ndist.destroy_process_group()\n" if joins else body
    return training_job(project, _ON_THE_GPU + body, joins=False, **options)


def judged(run, *checks):
    """The run, given that it passed, and not because these checks had nothing to look at."""
    run.assert_passed()
    assert set(checks) <= {check.name for check in run.result.checks if check.verdict == "pass"}, repr(run)
    return run


def notes_of(run):
    return {note.kind for note in run.result.notes}
