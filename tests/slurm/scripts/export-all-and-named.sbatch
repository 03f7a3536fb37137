#!/bin/bash
#SBATCH -N1 --export=ALL,GIVEN=1
export OWN=2
srun /bin/sh -c 'echo "## [$GIVEN] [$OWN]"'
srun --export=OWN,NEW=3 /bin/sh -c 'echo "## [$GIVEN] [$OWN] [$NEW]"'
