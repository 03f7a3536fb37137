# The guard reads LOCAL_RANK, which Slurm does not set, so every task takes itself for rank 0.
cluster:
  shared: [out]
jobs:
  train: {launcher: slurm, command: python broken.py}
checks:
  rank_zero_only: [out/log.txt]
warm: true
expect: [non-zero-writer]
