# One batch of one rank has no label. Its loss is 0/0, and averaging takes that to every rank.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [non-finite]
