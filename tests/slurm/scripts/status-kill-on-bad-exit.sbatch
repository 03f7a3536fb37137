#!/bin/bash
#SBATCH -N2
export SLURM_KILL_BAD_EXIT=1
srun sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 5; echo "## outlived it"'; echo "## $?"
srun -K0 sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 0.5; echo "## went on"'; echo "## $?"
