# Every rank divides by the tokens of all, and makes up for DDP's average.
jobs:
  train: {launcher: env, command: python fixed.py}
checks: {gradients: true}
warm: true
