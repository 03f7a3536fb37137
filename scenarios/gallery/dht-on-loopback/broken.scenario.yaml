# The first peer starts its DHT with the defaults, and so publishes an address on 127.0.0.1.
jobs:
  first:
    launcher: per-node
    nodes: [node0]
    command: python broken.py
    background: true
    ready: {output: 'join me at (?P<INITIAL_PEERS>\S+)'}
  others: {launcher: hivemind, command: python join.py, after: first}
warm: [hivemind]
expect: [loopback-only]
