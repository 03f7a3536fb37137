#!/bin/bash
#SBATCH -N1
. ./tasks.sh
tasks srun --gres=gpu:1
