"""Watches `torch.distributed`, and stands between torchrun and its ranks."""
