#!/bin/bash
#SBATCH -n2 --gres=gpu:2
. ./tasks.sh
srun -n1 --exact --gres=gpu:1 sh -c 'echo "## first $CUDA_VISIBLE_DEVICES"; touch up; until [ -e done ]; do sleep 0.05; done' &
await up
tasks srun -n1 --exact --gres=gpu:1
touch done; wait
