"""Rank 0 saves 1 GB with torch.save, and prints how long that took."""

import os
import time

import torch

if os.environ["RANK"] == "0":
    state = {f"layer{index}": torch.ones(4 << 20) for index in range(64)}
    began = time.monotonic()
    torch.save(state, "out/model.pt")
    print(time.monotonic() - began)
