# The script reads variables that this launcher does not set, so each node forms a world of its own.
jobs:
  train: {launcher: per-node, command: python broken.py}
warm: true
expect: [world-mismatch]
