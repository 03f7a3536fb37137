import json
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
results = [sample % 3 for sample in range(rank, 10, world)]

Path("parts").mkdir(exist_ok=True)
Path(f"parts/{rank}.json").write_text(json.dumps(results))
dist.barrier()
if rank == 0:
    parts = [json.loads(Path(f"parts/{other}.json").read_text()) for other in range(world)]
    print(f"{sum(map(len, parts))} results")
dist.destroy_process_group()
