# The sampler is given the global rank.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
