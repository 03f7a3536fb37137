#!/bin/bash
#SBATCH -N2 -n4 --gpus-per-task=1
# GPUs on each node: 2
. ./tasks.sh
allocation
tasks srun
