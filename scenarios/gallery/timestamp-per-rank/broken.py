import time
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")

name = time.strftime("%Y%m%d%H%M%S")
folder = Path("runs", name)
folder.mkdir(exist_ok=True)
print(f"logging to {folder}")
if dist.get_rank() == 0:
    (folder / "log.txt").write_text("epoch 0\n")
dist.barrier()
dist.destroy_process_group()
