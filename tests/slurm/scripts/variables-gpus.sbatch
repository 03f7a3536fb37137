#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 -c2 --gpus-per-task=1 -t 10 -J demo --mem=2G
. ./tasks.sh
variables script
srun -c2 bash -c '. ./tasks.sh; [ $SLURM_PROCID != 3 ] || variables task'
