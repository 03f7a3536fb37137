#!/bin/bash
#SBATCH -N2 -n8 -c16
. ./tasks.sh
allocation
tasks srun
