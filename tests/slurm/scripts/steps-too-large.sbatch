#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
. ./tasks.sh
tasks srun -n8
tasks srun -N3
tasks srun -N1 -n3
tasks srun -c2
tasks srun -n6 --overcommit
