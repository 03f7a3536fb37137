#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 --gpus-per-node=2 --open-mode=append
. ./tasks.sh
srun -N1 -n1 -w node1 -J small --exact bash -c '. ./tasks.sh; variables task'
