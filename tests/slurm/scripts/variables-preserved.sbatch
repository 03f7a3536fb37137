#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
srun -E -N1 -n1 sh -c 'echo "## $SLURM_NNODES $SLURM_NTASKS $SLURM_STEP_NUM_TASKS"'
TMPDIR=$PWD/made srun -n1 sh -c 'test -d $TMPDIR; echo "## $?"'
