#!/bin/bash
#SBATCH -n5 --ntasks-per-node=2
. ./tasks.sh
tasks srun
