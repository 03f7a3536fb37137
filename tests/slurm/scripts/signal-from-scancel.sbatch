#!/bin/bash
#SBATCH -N2
. ./tasks.sh
trap 'echo "## the script got USR2"; touch got' USR2
srun bash -c 'trap "echo \"## a task got USR1\"; exit" USR1; touch up$SLURM_PROCID; while :; do sleep 0.05; done' &
await up0 up1
scancel --batch --signal=USR2 $SLURM_JOB_ID
await got
scancel --signal=USR1 $SLURM_JOB_ID
wait $!; echo "## $?"
