# Rank 0 opens the only run, and tracks reduced values.
cluster:
  shared: [tracking]
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  rank_zero_only: [tracking]
warm: true
