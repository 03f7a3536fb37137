#!/bin/bash
#SBATCH --no-requeue
scontrol requeue $SLURM_JOB_ID; echo "## $?"
