# The count of labels is at least one, so such a batch adds nothing.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
