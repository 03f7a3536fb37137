# Every node has a local rank 0, so every node writes the checkpoint to the shared disk.
cluster:
  shared: [out]
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  rank_zero_only: [out/model.pt]
warm: true
expect: [non-zero-writer, write-conflict]
