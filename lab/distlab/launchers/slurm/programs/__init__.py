"""What the lab answers when a job runs one of Slurm's programs."""
