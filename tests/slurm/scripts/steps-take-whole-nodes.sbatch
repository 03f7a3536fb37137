#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
. ./tasks.sh
srun -N1 -n1 sh -c 'touch up; until [ -e done ]; do sleep 0.05; done' &
await up
tasks srun -N1 -n1
tasks srun -N1 -n1 -w node0 --immediate=1
touch done; wait
