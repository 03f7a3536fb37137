#!/bin/bash
#SBATCH -N2 --export=NONE
export MASTER_ADDR=node0
srun /bin/sh -c 'echo "## [$MASTER_ADDR] $SLURM_EXPORT_ENV"'
srun --export=ALL /bin/sh -c 'echo "## [$MASTER_ADDR]"'
unset SLURM_EXPORT_ENV
srun /bin/sh -c 'echo "## [$MASTER_ADDR]"'
