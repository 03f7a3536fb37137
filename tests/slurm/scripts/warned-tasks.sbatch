#!/bin/bash
#SBATCH -N2 --time=2 --signal=USR1@119 --no-requeue
trap 'echo "## the script was warned"' USR1
srun bash -c 'trap "echo \"## a task was warned\"; sleep 0.3; exit" USR1; touch up$SLURM_PROCID; . ./tasks.sh; await up0 up1; echo waiting; while :; do sleep 0.05; done'
