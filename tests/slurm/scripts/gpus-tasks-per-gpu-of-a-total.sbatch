#!/bin/bash
#SBATCH -N2 --gpus=4 --ntasks-per-gpu=1
# GPUs on each node: 2
. ./tasks.sh
allocation
tasks srun
