# The launcher finds a free port and lets it go, and something takes it before the store does.
cluster:
  nodes: 1
  conditions: [port-thief]
jobs:
  train: {launcher: per-node, nodes: [node0], ranks_per_node: 2, command: python broken.py}
warm: true
expect: [port-race]
