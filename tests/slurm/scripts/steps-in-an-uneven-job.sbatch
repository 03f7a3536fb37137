#!/bin/bash
#SBATCH -N2 -n4
. ./tasks.sh
tasks srun -n2
tasks srun -n3
tasks srun --ntasks-per-node=1
tasks srun -m cyclic
