"""Fits a line by gradient descent. Each rank holds a share of the rows."""

import json
from pathlib import Path

import numpy as np
from distlab import record
from mpi4py import MPI

ROWS, FEATURES, STEPS, RATE = 1001, 8, 30, 0.1

world = MPI.COMM_WORLD
random = np.random.default_rng(0)
inputs = random.normal(size=(ROWS, FEATURES))
targets = inputs @ random.normal(size=FEATURES) + random.normal(scale=0.1, size=ROWS)
inputs, targets = inputs[world.rank :: world.size], targets[world.rank :: world.size]

weights = np.zeros(FEATURES)
for _ in range(STEPS):
    gradient = 2 * inputs.T @ (inputs @ weights - targets)
    world.Allreduce(MPI.IN_PLACE, gradient)
    weights -= RATE * gradient / ROWS

errors = (inputs @ weights - targets) ** 2
record("loss", errors.mean(), weight=len(errors))
loss = world.allreduce(errors.sum()) / ROWS
print(f"rank {world.rank} of {world.size} on {MPI.Get_processor_name()} has {len(errors)} rows")

if world.rank == 0:
    out = Path("out")
    out.mkdir(exist_ok=True)
    np.save(out / "weights.npy", weights)
    (out / "metrics.json").write_text(json.dumps({"loss": loss}))
