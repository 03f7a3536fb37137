# The sampler is given the local rank, so every node trains on the first node's share.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [duplicate-data]
