# Rank 0 makes the folder of a checkpoint, and another node goes on believing that it is missing.
cluster:
  shared: [out]
  conditions: [nfs]
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [rank-failed, stale-view]
