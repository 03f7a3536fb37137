import os
import subprocess

import torch.distributed as dist

hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True)
dist.init_process_group(
    "gloo",
    init_method=f"tcp://{hosts.split()[0]}:29500",
    rank=int(os.environ["SLURM_PROCID"]),
    world_size=int(os.environ["SLURM_NTASKS"]),
)

if dist.get_rank() == 0:
    with open("out/log.txt", "a") as log:
        log.write("epoch 0\n")
dist.barrier()
dist.destroy_process_group()
