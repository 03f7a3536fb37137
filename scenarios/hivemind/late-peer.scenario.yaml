# A third peer comes late, loads the swarm's model, and joins the count.
cluster:
  nodes: 3
  conditions: [{late-node: {node: node2, seconds: 30}}]
jobs:
  monitor:
    command: python monitor.py --steps 3 --peers 3
    nodes: [node0]
    background: true
    ready: {output: 'peers join through (?P<INITIAL_PEERS>\S+/p2p/\w+)'}
    env: {WANDB_ERROR_REPORTING: false}
  peers:
    launcher: hivemind
    after: monitor
    command: python peer.py --min-peers 2
checks:
  rank_zero_only: [{path: wandb, job: monitor}]
  metrics:
    # `gaps: skip`, since a peer that has to catch up with the others leaves steps out.
    - published: {wandb: wandb, key: loss, job: monitor}
      equals: {sum: {recorded: loss}, divided_by: {recorded: mini_steps}, gaps: skip}
    - published: {wandb: wandb, key: alive peers, job: monitor}
      equals: {count: {recorded: mini_steps}, gaps: skip}
    - published: {wandb: wandb, key: samples, job: monitor}
      equals: {sum: {recorded: samples_accumulated}, gaps: skip}
    - published: {wandb: wandb, key: performance, job: monitor}
      equals: {sum: {recorded: samples_per_second}, gaps: skip}
    - published: {wandb: wandb, key: alive peers, job: monitor, at: last}
      equals: 3
