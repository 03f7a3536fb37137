"""Follows training. The modules of this package import torch, so load them only once the job has."""
