#!/bin/bash
#SBATCH -n4 --ntasks-per-gpu=2
. ./tasks.sh
allocation
tasks srun
