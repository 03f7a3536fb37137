# A Slurm job is preempted twice and requeued, and must end as if nothing had happened.
jobs:
  train:
    command: sbatch train.sbatch
faults:
  # The warning is the script's own `--signal`.
  - preempt:
    when: {step: 7}
  # The second attempt gets none, and dies with its second checkpoint half written.
  - preempt: {signal: KILL}
    when: {writing: checkpoints/last.pt, count: 2}
checks:
  resume: true
  rank_zero_only: [checkpoints/last.pt, out/metrics.json]
  metrics:
    # The warning cost no step, and the kill only those since the checkpoint before it.
    - published: {json: out/metrics.json, key: resumed_from}
      equals: 10
warm: true
