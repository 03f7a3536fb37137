#!/bin/bash
#SBATCH -n3 -c32
. ./tasks.sh
allocation
tasks srun
