#!/bin/bash
#SBATCH --gpus=4 --gpus-per-node=2
. ./tasks.sh
allocation
tasks srun
