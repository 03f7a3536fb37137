import aim
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    aim.Repo.from_path("tracking", init=True)
dist.barrier()
loss = torch.tensor(1.0 + dist.get_rank())

dist.all_reduce(loss)
if dist.get_rank() == 0:
    run = aim.Run(repo="tracking", system_tracking_interval=None, capture_terminal_logs=False)
    run.track(loss.item() / dist.get_world_size(), name="loss", step=0)
    run.close()
dist.barrier()
dist.destroy_process_group()
