#!/bin/bash
#SBATCH -N2 --requeue --open-mode=append
echo "## restart [$SLURM_RESTART_COUNT] of job $SLURM_JOB_ID"
srun -n1 sh -c 'echo "## step $SLURM_STEP_ID"'
[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 20; echo "## went on"; }
