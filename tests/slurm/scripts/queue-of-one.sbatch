#!/bin/bash
#SBATCH -N2 -t 90 -J demo
squeue -h -j $SLURM_JOB_ID -o '## %i %j %t %T %D %N %l %P'
squeue -o '## %.8i|%8j|%.2t' --me
squeue | head -n 1 | sed 's/^/## /'
squeue -h -n other | wc -l | sed 's/^/## /'
squeue -h -j $SLURM_JOB_ID -O JobID:6,State:9,NumNodes | sed 's/^/## /; s/ *$//'
squeue -l -h -j $SLURM_JOB_ID | awk '{ print "##", $1, $3, $5, $7, $9 }'
