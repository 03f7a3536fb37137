# Rank 0 alone removes the older checkpoints.
cluster:
  shared: [out]
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
