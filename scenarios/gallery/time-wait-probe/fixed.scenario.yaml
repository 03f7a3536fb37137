# The test of the port sets SO_REUSEADDR, as the listener does.
cluster:
  nodes: 1
jobs:
  first: {launcher: env, nodes: [node0], command: python fixed.py}
  restart: {launcher: env, nodes: [node0], command: python fixed.py, after: first}
