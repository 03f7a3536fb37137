# The script reads the launcher's variables, and has no defaults to fall back on.
jobs:
  train: {launcher: per-node, command: python fixed.py}
warm: true
