#!/bin/bash
#SBATCH -N2
. ./tasks.sh
variables script
srun bash -c '. ./tasks.sh; [ $SLURM_PROCID = 0 ] || variables task'
