#!/bin/bash
#SBATCH -N3 -n2
. ./tasks.sh
allocation
tasks srun
