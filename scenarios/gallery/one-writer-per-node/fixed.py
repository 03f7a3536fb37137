import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)

if dist.get_rank() == 0:
    torch.save(model.state_dict(), "out/model.pt")
dist.barrier()
dist.destroy_process_group()
