"""A training loop that logs and saves. It takes a number of steps, and prints the seconds that they took."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
os.makedirs("out", exist_ok=True)
dist.barrier()
began = time.monotonic()
for step in range(int(sys.argv[1])):
    batch = torch.randn(1024, 256)
    optimizer.zero_grad()
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
    if dist.get_rank() == 0 and step % 10 == 0:
        with open("out/metrics.csv", "a") as log:
            print(step, loss.item(), sep=",", file=log)
    if dist.get_rank() == 0 and step % 100 == 0:
        torch.save(model.state_dict(), "out/model.tmp")
        os.replace("out/model.tmp", "out/model.pt")
print(time.monotonic() - began)
dist.destroy_process_group()
