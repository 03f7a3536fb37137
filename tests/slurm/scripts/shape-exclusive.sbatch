#!/bin/bash
#SBATCH -N2 -n4 --exclusive
. ./tasks.sh
echo "## $SLURM_TASKS_PER_NODE"
tasks srun
tasks srun -n6
