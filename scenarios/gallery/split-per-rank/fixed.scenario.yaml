# The split has a generator of its own, with one seed on all ranks.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
