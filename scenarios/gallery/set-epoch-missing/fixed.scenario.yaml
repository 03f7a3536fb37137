# The sampler is told each epoch before the loader starts it.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
