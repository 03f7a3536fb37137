# The launcher starts the store on port 0, keeps it open, and hands out the port that it got.
cluster:
  nodes: 1
  conditions: [port-thief]
jobs:
  train: {launcher: per-node, nodes: [node0], ranks_per_node: 2, command: python fixed.py}
warm: true
