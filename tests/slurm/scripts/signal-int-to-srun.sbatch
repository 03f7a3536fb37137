#!/bin/bash
#SBATCH -N1
. ./tasks.sh
srun bash -c 'trap "echo \"## interrupted\"; exit 4" INT; touch up; while :; do sleep 0.05; done' &
await up
kill -INT $!; sleep 0.3; echo "## once is not enough"; kill -INT $!; wait $!; echo "## $?"
