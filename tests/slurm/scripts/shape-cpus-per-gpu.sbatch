#!/bin/bash
#SBATCH -N2 --gpus-per-node=2 --cpus-per-gpu=3
. ./tasks.sh
allocation
tasks srun
