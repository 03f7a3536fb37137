#!/bin/bash
#SBATCH --array=0-4:2%1 -n2
srun sh -c 'echo "## $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_STEP $SLURM_STEP_ID"'
