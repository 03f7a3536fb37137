# Rank 0 looks for the file, and all ranks follow its answer.
cluster:
  shared: [out]
  conditions: [{slow-disk: {seconds: 3}}]
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
hang_after: 5
