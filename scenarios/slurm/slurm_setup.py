"""Forms a process group from Slurm's variables alone."""

import os
import socket
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

PREFERRED_PORT = 16500
SHARED_FOLDER = Path("rendezvous")
PATIENCE_S = 300


def join_group() -> torch.device:
    """Outside a Slurm step the job is one process, and has no group."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Under --gpus-per-task, each task sees only its own GPU.
        device = torch.device("cuda", int(os.environ.get("SLURM_LOCALID", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if "SLURM_STEP_ID" in os.environ:
        rank, world = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        host = os.environ.get("MASTER_ADDR") or first_host()
        store = open_store(host, rank, world)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world)
    return device


def first_host() -> str:
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    return subprocess.check_output(command, text=True).split()[0]


def open_store(host: str, rank: int, world: int) -> dist.Store:
    if "MASTER_PORT" in os.environ:
        return dist.TCPStore(host, int(os.environ["MASTER_PORT"]), world, is_master=rank == 0)
    # Only rank 0 can know which port is free on its node, so it chooses, and tells the others.
    names = (os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    notice = SHARED_FOLDER / "-".join(names)
    if rank != 0:
        return dist.TCPStore(host, wait_for_port(notice), world)
    listener = take_port()
    port = listener.getsockname()[1]
    announce_port(notice, port)
    # The store gets the open socket: a port that is let go can be taken before it is bound again.
    store = dist.TCPStore(host, port, world, is_master=True, master_listen_fd=listener.detach())
    notice.unlink()
    return store


def take_port() -> socket.socket:
    try:
        return socket.create_server(("", PREFERRED_PORT))
    except OSError:
        return socket.create_server(("", 0))


def announce_port(notice: Path, port: int) -> None:
    notice.parent.mkdir(exist_ok=True)
    draft = notice.with_suffix(".tmp")
    draft.write_text(str(port))
    draft.replace(notice)


def wait_for_port(notice: Path) -> int:
    deadline = time.monotonic() + PATIENCE_S
    while not notice.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank 0 did not write {notice}; is that folder shared between the nodes?")
        time.sleep(0.05)
    return int(notice.read_text())
