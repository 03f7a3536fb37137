import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
# A batch of 128 such images is 74 MB, and a worker hands it over through /dev/shm.
images = [torch.zeros(3, 224, 224)] * 128
for batch in DataLoader(images, batch_size=128, num_workers=1):
    dist.all_reduce(batch.mean())
dist.destroy_process_group()
