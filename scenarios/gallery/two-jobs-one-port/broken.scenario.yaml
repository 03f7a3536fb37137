# A second job on the node keeps the default master port, which the first one holds.
cluster:
  nodes: 1
jobs:
  long:
    launcher: env
    nodes: [node0]
    command: python job.py 100000
    background: true
    ready: {output: step 0}
  short:
    launcher: env
    nodes: [node0]
    command: python job.py 2
    after: long
warm: true
expect: [port-in-use]
