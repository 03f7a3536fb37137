from pathlib import Path

import torch
import torch.distributed as dist

cache = Path("cache/tokens.pt")
dist.init_process_group("gloo")

# Only rank 0 looks: on NFS, a node that has missed the file goes on missing it after the barrier.
if dist.get_rank() == 0 and not cache.exists():
    torch.save(torch.arange(1000), cache)
dist.barrier()
print(f"the cache holds {cache.stat().st_size} bytes")
dist.destroy_process_group()
