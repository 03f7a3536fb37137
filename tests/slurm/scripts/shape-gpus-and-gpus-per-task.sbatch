#!/bin/bash
#SBATCH --gpus=4 --gpus-per-task=2
. ./tasks.sh
allocation
tasks srun
