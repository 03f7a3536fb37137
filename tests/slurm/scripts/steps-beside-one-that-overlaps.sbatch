#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1
. ./tasks.sh
srun --overlap sh -c 'touch up; until [ -e done ]; do sleep 0.05; done' &
await up
tasks srun --immediate=2
touch done; wait
