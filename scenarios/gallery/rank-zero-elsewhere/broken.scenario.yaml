# The next step looks for rank 0's output on the rendezvous host, and c10d has put rank 0 elsewhere.
cluster:
  conditions: [shuffled-ranks]
jobs:
  train:
    launcher: torchrun
    options: {rdzv-backend: c10d}
    command: python train.py
  publish: {launcher: env, nodes: [node0], command: python publish.py, after: train}
warm: true
expect: [missing-on-node]
