"""The Slurm programs that a job finds in a node: srun, scontrol and their companions."""
