import os
from pathlib import Path

import torch
import torch.distributed as dist

cache = Path("cache/tokens.pt")
is_cached = cache.exists()
dist.init_process_group("gloo")

if not is_cached and int(os.environ["LOCAL_RANK"]) == 0:
    torch.save(torch.arange(1000), cache)
dist.barrier()
print(f"the cache holds {cache.stat().st_size} bytes")
dist.destroy_process_group()
