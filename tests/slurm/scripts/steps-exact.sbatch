#!/bin/bash
#SBATCH -N1 -n3
. ./tasks.sh
srun -n1 --exact sh -c 'touch up1; until [ -e done ]; do sleep 0.05; done' &
srun -n1 -c1 sh -c 'touch up2; until [ -e done ]; do sleep 0.05; done' &
await up1 up2
tasks srun -n1 --exclusive
tasks srun -n2 --exact --immediate=1
tasks srun -n1 --whole --immediate=1
touch done; wait
