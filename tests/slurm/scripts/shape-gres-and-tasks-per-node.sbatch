#!/bin/bash
#SBATCH --gres=gpu:2 --ntasks-per-node=2
. ./tasks.sh
allocation
tasks srun
