# Every rank names the tensor's type.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
