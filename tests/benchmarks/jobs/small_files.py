"""Writes a small file for each of 20,000 items, and prints the seconds that the loop took."""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist


def with_open(name, item):
    with open(f"{name}.txt", "w") as file:
        file.write(f"item {item}\n")


def with_pathlib(name, item):
    Path(f"{name}.txt").write_text(f"item {item}\n")


def with_json(name, item):
    with open(f"{name}.json", "w") as file:
        json.dump({"item": item, "score": item / 7}, file)


def with_numpy(name, item):
    np.save(f"{name}.npy", np.full(16, item))


def with_torch(name, item):
    torch.save(torch.full((16,), item), f"{name}.pt")


WAYS = {"open": with_open, "pathlib": with_pathlib, "json": with_json, "numpy": with_numpy, "torch": with_torch}
parser = argparse.ArgumentParser()
parser.add_argument("way", choices=WAYS)
parser.add_argument("--rank-zero", action="store_true", help="rank 0 writes all the files")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank, writers = dist.get_rank(), 1 if arguments.rank_zero else dist.get_world_size()
os.makedirs("out", exist_ok=True)
dist.barrier()
began = time.monotonic()
for item in range(rank, 20_000, writers) if rank < writers else ():
    WAYS[arguments.way](f"out/item_{item}", item)
dist.barrier()
print(time.monotonic() - began)
dist.destroy_process_group()
