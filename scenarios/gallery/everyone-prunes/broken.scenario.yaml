# Every rank removes the older checkpoints, and the slower one finds them gone.
cluster:
  shared: [out]
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [rank-failed, write-conflict]
