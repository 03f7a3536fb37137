#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1 -c4
. ./tasks.sh
tasks srun -n6 -c1
tasks srun -n4 -c2
tasks srun -n4 -c3
