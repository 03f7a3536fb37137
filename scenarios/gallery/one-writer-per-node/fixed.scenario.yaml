# Only one process in the job has global rank 0.
cluster:
  shared: [out]
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  rank_zero_only: [out/model.pt]
warm: true
