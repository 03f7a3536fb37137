#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 -m cyclic
. ./tasks.sh
allocation
tasks srun
