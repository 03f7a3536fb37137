#!/bin/bash
#SBATCH -n3
. ./tasks.sh
allocation
tasks srun
