# A third node that can be dialled introduces the peers, and holds what they share.
cluster:
  nodes: 3
  conditions: [{nat: [node1, node2]}]
jobs:
  first:
    launcher: per-node
    nodes: [node0]
    command: python first.py
    background: true
    ready: {output: 'join me at (?P<INITIAL_PEERS>\S+)'}
  others: {launcher: hivemind, command: python join.py, after: first}
warm: [hivemind]
