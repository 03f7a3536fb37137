# The labels of all ranks are counted, and as at least one. So such a batch adds nothing, and weighs nothing.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
