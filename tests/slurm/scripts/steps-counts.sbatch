#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
. ./tasks.sh
tasks srun -n1
tasks srun -n2
tasks srun -n3
tasks srun -N2 -n2
tasks srun -N1 -n2
tasks srun -n2 --ntasks-per-node=1
tasks srun --ntasks-per-node=1
tasks srun -m cyclic
