#!/bin/bash
#SBATCH --gpus=2 --ntasks-per-gpu=2
. ./tasks.sh
allocation
tasks srun
