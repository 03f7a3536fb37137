"""Slurm: its tasks, batch scripts and `srun`."""
