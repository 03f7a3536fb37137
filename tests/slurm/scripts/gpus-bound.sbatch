#!/bin/bash
#SBATCH -N1 --ntasks-per-node=4 --gres=gpu:4
. ./tasks.sh
tasks srun --gpu-bind=single:1
tasks srun --gpu-bind=single:2
tasks srun --gpu-bind=map_gpu:3,1
tasks srun --gpu-bind=mask_gpu:0x3,0xc
tasks srun --gpu-bind=per_task:1
tasks srun --gpu-bind=closest
