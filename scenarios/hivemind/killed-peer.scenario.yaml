# One peer of three dies. The others train on, and it leaves the count once its record has expired.
cluster:
  nodes: 3
jobs:
  monitor:
    command: python monitor.py --steps 3 --peers 2
    nodes: [node0]
    background: true
    ready: {output: 'peers join through (?P<INITIAL_PEERS>\S+/p2p/\w+)'}
    env: {WANDB_ERROR_REPORTING: false}
  peers:
    launcher: hivemind
    after: monitor
    command: python peer.py --min-peers 3 --record-seconds 15
faults:
  - kill: {rank: 2}
    when: {output: 3 alive peers, job: monitor}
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
      equals: 2
