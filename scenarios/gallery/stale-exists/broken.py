from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
state, step = Path("out/state.txt"), torch.zeros(1)


def resume():
    if state.exists():
        if dist.get_rank() == 0:
            step.fill_(int(state.read_text()))
        dist.broadcast(step, src=0)


resume()
dist.barrier()
if dist.get_rank() == 0:
    state.write_text("100")
dist.barrier()
resume()
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
