#!/bin/bash
#SBATCH -N2 --gpus-per-node=2 --ntasks-per-gpu=1
. ./tasks.sh
allocation
tasks srun
