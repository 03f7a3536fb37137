#!/bin/bash
#SBATCH -N1 --export=GIVEN=1
export OWN=2
srun /bin/sh -c 'echo "## [$GIVEN] [$OWN]"'
