# Rank 0 looks for the file, and all ranks follow its answer.
cluster:
  shared: [out]
  conditions: [nfs]
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
hang_after: 5
