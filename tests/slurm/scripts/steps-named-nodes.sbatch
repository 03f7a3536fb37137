#!/bin/bash
#SBATCH -N3 --ntasks-per-node=2
. ./tasks.sh
tasks srun -N1 -n1 -w node1
tasks srun -N2 -n2 -w node2
tasks srun -N2 -n4 -x node0
tasks srun -N1 -n1 -r2
tasks srun -n4
tasks srun -N1 -n1 -w node7
tasks srun -n4 --ntasks-per-node=2
