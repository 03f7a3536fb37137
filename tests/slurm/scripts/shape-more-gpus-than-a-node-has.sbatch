#!/bin/bash
#SBATCH -n10 --gpus-per-task=1
. ./tasks.sh
allocation
tasks srun
