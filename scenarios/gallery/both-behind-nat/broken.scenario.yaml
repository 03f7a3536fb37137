# Both peers can dial out and neither can be dialled, so the second cannot join the first.
cluster:
  conditions: [{nat: [node0, node1]}]
jobs:
  first:
    launcher: per-node
    nodes: [node0]
    command: python first.py
    background: true
    ready: {output: 'join me at (?P<INITIAL_PEERS>\S+)'}
  others: {launcher: hivemind, nodes: [node1], command: python join.py, after: first}
warm: [hivemind]
expect: [unreachable]
