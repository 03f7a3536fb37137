import json
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
print("joined")
time.sleep(2)
print(f"own loss {rank:.4f} over samples {rank + 1}")
loss = torch.tensor(float(rank))
dist.all_reduce(loss)
if os.environ["LOCAL_RANK"] == "0":
    os.makedirs("out", exist_ok=True)
    with open("out/model.pt", "w") as file:
        file.write("weights\n")
if rank == 0:
    with open("out/metrics.json", "w") as file:
        json.dump({"loss": loss.item() / dist.get_world_size()}, file)
dist.destroy_process_group()
