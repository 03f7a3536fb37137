#!/bin/bash
#SBATCH -w node[0-1]
. ./tasks.sh
allocation
tasks srun
