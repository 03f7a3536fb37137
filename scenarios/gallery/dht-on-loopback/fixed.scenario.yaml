# The first peer listens on its node's address, and publishes that.
jobs:
  first:
    launcher: per-node
    nodes: [node0]
    command: python fixed.py
    background: true
    ready: {output: 'join me at (?P<INITIAL_PEERS>\S+)'}
  others: {launcher: hivemind, command: python join.py, after: first}
warm: [hivemind]
