#!/bin/bash
#SBATCH -n2 --gres=gpu:2
. ./tasks.sh
srun -n1 --exact sh -c 'touch up; until [ -e done ]; do sleep 0.05; done' &
await up
tasks srun -n1 --exact --immediate=1
tasks srun -n1 --exact --gres=none
tasks srun -n1 --overlap
touch done; wait
