# `tasks srun ...` prints a line with each task's node, number, local number and GPUs, and srun's status.
tasks() {
    local shown
    shown=$(set -o pipefail; env "$@" /bin/sh -c 'echo $SLURMD_NODENAME:$SLURM_PROCID:$SLURM_LOCALID:gpu=$CUDA_VISIBLE_DEVICES' 2>/dev/null </dev/null | sort | xargs)
    echo "## $* -> $? $shown"
}
allocation() {
    echo "## $SLURM_JOB_NODELIST tasks=$SLURM_NTASKS/$SLURM_TASKS_PER_NODE cpus=$SLURM_JOB_CPUS_PER_NODE gpus=$SLURM_GPUS_ON_NODE/$CUDA_VISIBLE_DEVICES"
}
variables() { env | grep -E '^(SLURM|SRUN|CUDA|TMPDIR|ENVIRONMENT)' | sort | sed "s/^/## $1 /"; }
await() { for file; do until [ -e "$file" ]; do sleep 0.05; done; done; }
