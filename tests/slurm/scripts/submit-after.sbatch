#!/bin/bash
#SBATCH -N1
first=$(sbatch --parsable --wrap 'sleep 0.5; touch first')
sbatch -Q --dependency=afterok:$first --wrap 'test -e first; echo "## after the first: $?"'
never=$(sbatch --parsable --dependency=afterany:$SLURM_JOB_ID --wrap 'echo "## ran"')
squeue -h -j $never -o '## %T'
scancel $never
squeue -h -j $never -t all -o '## %T'
