#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:4
. ./tasks.sh
tasks srun -N1 -n1
tasks srun -N1 -n1 --gres=gpu:1
tasks srun -N1 -n1 --gpus=1
tasks srun --gpus-per-node=2
tasks srun --gpus-per-task=1
tasks srun --gres=none
tasks srun --gres=gpu:5
tasks srun --gpus-per-task=3
