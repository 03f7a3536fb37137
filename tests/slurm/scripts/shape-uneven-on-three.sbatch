#!/bin/bash
#SBATCH -N3 -n7 -c2
. ./tasks.sh
allocation
tasks srun -c2
