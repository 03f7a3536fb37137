#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1
. ./tasks.sh
srun sh -c 'touch up; until [ -e done ]; do sleep 0.05; done' &
await up
tasks srun --overlap
tasks SLURM_OVERLAP=1 srun
tasks srun --immediate=1
touch done; wait
