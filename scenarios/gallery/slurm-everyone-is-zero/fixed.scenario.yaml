# The guard asks the process group.
cluster:
  shared: [out]
jobs:
  train: {launcher: slurm, command: python fixed.py}
checks:
  rank_zero_only: [out/log.txt]
warm: true
