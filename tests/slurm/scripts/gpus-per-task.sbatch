#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=2
. ./tasks.sh
allocation
tasks srun
tasks srun -N1 -n1
tasks srun --gpus-per-task=1
