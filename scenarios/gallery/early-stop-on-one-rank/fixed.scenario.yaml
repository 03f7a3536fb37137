# The ranks average the score, and so stop together.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
hang_after: 5
