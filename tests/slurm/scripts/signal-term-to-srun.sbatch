#!/bin/bash
#SBATCH -N2
. ./tasks.sh
for signal in TERM HUP; do
    srun bash -c 'trap "echo \"## handled\"; exit" TERM HUP; touch up$SLURM_PROCID; sleep 20 & wait' &
    await up0 up1; rm up0 up1
    kill -$signal $!; wait $!; echo "## $signal: $?"
done
