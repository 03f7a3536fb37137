from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)

for epoch in range(2):
    older = sorted(Path("out").glob("epoch-*"))
    dist.barrier()
    if dist.get_rank() == 0:
        Path(f"out/epoch-{epoch}").mkdir()
        torch.save(model.state_dict(), f"out/epoch-{epoch}/model.pt")
    dist.barrier()
    for folder in older:
        (folder / "model.pt").unlink()
        folder.rmdir()
dist.barrier()
dist.destroy_process_group()
