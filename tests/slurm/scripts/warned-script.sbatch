#!/bin/bash
#SBATCH -N2 --time=2 --signal=B:USR2@119 --no-requeue
trap 'echo "## the script was warned"; touch done' USR2
srun bash -c 'trap "echo \"## a task was warned\"" USR2; touch up$SLURM_PROCID; . ./tasks.sh; await up0 up1; echo waiting; until [ -e done ]; do sleep 0.05; done' &
wait; wait
