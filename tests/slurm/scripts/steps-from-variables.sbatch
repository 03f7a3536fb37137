#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2
. ./tasks.sh
tasks SLURM_NTASKS=2 srun
tasks SLURM_NTASKS=2 SLURM_NPROCS=2 SLURM_NTASKS_PER_NODE=1 srun
tasks SLURM_NTASKS=2 srun -n4
tasks SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1 SLURM_NTASKS=2 srun
tasks SLURM_DISTRIBUTION=cyclic srun
tasks SLURM_LABELIO=1 srun
tasks SLURM_GPUS_PER_TASK=1 srun
tasks SLURM_GRES=gpu:1 srun
