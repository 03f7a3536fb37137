#!/bin/bash
#SBATCH -N2-3 --ntasks-per-node=1
. ./tasks.sh
allocation
tasks srun
