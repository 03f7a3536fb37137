# The loss comes from the wrapper.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
