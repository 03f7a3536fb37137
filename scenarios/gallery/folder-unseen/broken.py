from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
folder = Path("out/step-100")

assert not folder.exists(), "this checkpoint has been saved already"
dist.barrier()
if dist.get_rank() == 0:
    folder.mkdir()
dist.barrier()
torch.save(torch.ones(4), folder / f"shard{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
