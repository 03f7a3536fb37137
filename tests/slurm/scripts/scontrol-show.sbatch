#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 -t 1-02:03 -J demo
scontrol show job $SLURM_JOB_ID | tr ' ' '\n' | grep -E '^(JobId|JobName|JobState|Requeue|Restarts|TimeLimit|NodeList|BatchHost|NumNodes|NumCPUs|NumTasks|StdOut|StdErr|WorkDir|Command)=' | sed "s|$PWD|.|; s/^/## /"
scontrol -o show job $SLURM_JOB_ID | grep -cE 'EndTime=[0-9-]{10}T' | sed 's/^/## /'
echo "##" $(scontrol show hostnames) $(scontrol show hostlist a1,a2,b)
scontrol show job 7; echo "## $?"
