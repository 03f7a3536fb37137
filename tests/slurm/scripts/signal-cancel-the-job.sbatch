#!/bin/bash
#SBATCH -N1
. ./tasks.sh
cat > inner.sh <<'END'
#!/bin/bash
trap 'echo "## the script got TERM"; wait; exit 0' TERM
srun bash -c 'trap "echo \"## a task got TERM\"; exit" TERM; touch up; while :; do sleep 0.05; done' &
wait
END
job=$(sbatch --parsable inner.sh); await up; scancel $job
