#!/bin/bash
#SBATCH -N2 -n4 --gres=gpu:2
. ./tasks.sh
allocation
tasks srun
