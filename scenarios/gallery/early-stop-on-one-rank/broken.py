import torch
import torch.distributed as dist

dist.init_process_group("gloo")

for epoch in range(10):
    gradients = torch.ones(4)
    dist.all_reduce(gradients)
    val_loss = torch.tensor(1 / (1 + epoch + dist.get_rank()))
    if val_loss < 0.3:
        break
dist.destroy_process_group()
