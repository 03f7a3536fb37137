# The first rank of each node builds a cache that the nodes share.
cluster:
  shared: [cache]
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [write-conflict]
