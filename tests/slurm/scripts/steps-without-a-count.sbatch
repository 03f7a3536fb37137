#!/bin/bash
#SBATCH -N2 -c2
. ./tasks.sh
tasks srun
tasks srun -N1
tasks srun -c1 --ntasks-per-node=2
