#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
srun sh -c 'exit $SLURM_PROCID'; echo "## highest $?"
srun -n2 sh -c '[ $SLURM_PROCID = 0 ] || kill -TERM $$'; echo "## signalled $?"
exit 7
