# The listener, which sets SO_REUSEADDR, is its own test of the port. A separate one would leave a race.
cluster:
  nodes: 1
jobs:
  first: {launcher: env, nodes: [node0], command: python fixed.py}
  restart: {launcher: env, nodes: [node0], command: python fixed.py, after: first}
