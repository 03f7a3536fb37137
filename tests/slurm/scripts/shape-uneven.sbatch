#!/bin/bash
#SBATCH -N2 -n4
. ./tasks.sh
allocation
tasks srun
