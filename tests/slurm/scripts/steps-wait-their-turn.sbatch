#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1
. ./tasks.sh
srun sh -c 'touch up; sleep 1; touch ended$SLURM_PROCID' &
await up
srun sh -c 'test -e ended$SLURM_PROCID'; echo "## the first had ended: $?"
wait
