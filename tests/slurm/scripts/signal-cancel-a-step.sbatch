#!/bin/bash
#SBATCH -N2
. ./tasks.sh
srun bash -c 'touch up$SLURM_PROCID; exec sleep 20' &
await up0 up1
scancel $SLURM_JOB_ID.0; wait $!; echo "## $?"
