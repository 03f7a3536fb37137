#!/bin/bash
#SBATCH -N2 --gpus=4
# GPUs on each node: 2
. ./tasks.sh
allocation
tasks srun
