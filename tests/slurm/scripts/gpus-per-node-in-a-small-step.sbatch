#!/bin/bash
#SBATCH -N2 --gpus-per-node=2 --ntasks-per-node=2
. ./tasks.sh
tasks srun -N1 -n1 --gres=gpu:1
