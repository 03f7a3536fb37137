# A hivemind swarm is split in two, trains on, heals, and ends with one model.
cluster:
  nodes: 3
jobs:
  peers:
    # The launcher starts the DHT's root on node0, and gives its address in INITIAL_PEERS.
    launcher: hivemind
    command: python peer.py --rounds 10
faults:
  - partition: [[node0, node1], [node2]]
    when: {output: whole round 2$, rank: 2}
    for: 10
checks:
  metrics:
    # The peer that was cut off had to go on alone.
    - published: {recorded: short_rounds, rank: 2}
      equals: {at_least: 1}
    - published: {recorded: final_loss}
      equals: every_rank
      tolerance: 1e-4
    # It begins near 8.
    - published: {recorded: final_loss}
      equals: {at_most: 2}
