import distlab
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
sequences = [torch.full((tokens,), 4 / tokens**0.5) for tokens in (200, 2, 90, 5) * world]
token_losses = torch.cat(sequences[rank::world])
distlab.record("loss", token_losses.mean().item(), weight=len(token_losses))

totals = torch.tensor([token_losses.sum(), len(token_losses)])
dist.all_reduce(totals)
loss = totals[0] / totals[1]
if rank == 0:
    print(f"loss {loss:.4f}")
dist.destroy_process_group()
