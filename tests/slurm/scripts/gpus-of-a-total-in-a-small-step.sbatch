#!/bin/bash
#SBATCH -N2 --gpus=4 --ntasks-per-node=2
. ./tasks.sh
# GPUs on each node: 2
tasks srun -N1 -n1
tasks srun -N1 -n1 --gpus=1
tasks srun -N2 -n2 --gpus=2
tasks srun -N1 -n1 --gres=gpu:1
