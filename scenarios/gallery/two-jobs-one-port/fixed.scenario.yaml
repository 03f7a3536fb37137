# Each job has a master port of its own.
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
    env: {MASTER_PORT: 29501}
warm: true
