#!/bin/bash
#SBATCH --gpus=2
. ./tasks.sh
allocation
tasks srun
