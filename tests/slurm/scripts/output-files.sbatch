#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1
srun -o 'task-%j-%s-%t-%N.txt' hostname
srun -l -o both.txt hostname
grep -H . task-*.txt | sed 's/^/## /'; sort both.txt | sed 's/^/## /'
