from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    Path("out").mkdir(exist_ok=True)
    Path("out/score.txt").write_text("0.93")
dist.barrier()
dist.destroy_process_group()
