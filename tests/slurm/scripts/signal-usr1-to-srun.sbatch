#!/bin/bash
#SBATCH -N2
. ./tasks.sh
srun bash -c 'trap "echo \"## handled\"; exit 5" USR1; touch up$SLURM_PROCID; while :; do sleep 0.05; done' &
await up0 up1
kill -USR1 $!; wait $!; echo "## $?"
