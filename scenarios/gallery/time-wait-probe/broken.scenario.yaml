# Just after a run, a plain bind calls the port busy, though only closed connections linger on it.
cluster:
  nodes: 1
jobs:
  first: {launcher: env, nodes: [node0], command: python broken.py}
  restart: {launcher: env, nodes: [node0], command: python broken.py, after: first}
expect: [port-in-use]
