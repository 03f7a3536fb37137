# torchrun loses a rank, and then a whole node. Each time the job resumes from its checkpoint.
cluster:
  nodes: 2
  shared: [checkpoints]
jobs:
  train:
    launcher: torchrun
    ranks_per_node: 2
    command: python train.py
    options:
      nnodes: "1:2"
      max-restarts: 2
      rdzv-backend: c10d
      # By default torchrun takes 45 s to give up on a node. Much less than this, and it gives up on a busy one.
      rdzv-conf: {keep_alive_interval: 2, keep_alive_max_attempt: 3, last_call_timeout: 8}
    # A fresh store for each attempt. The lab would set this itself, but a real cluster does not.
    env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}
faults:
  - kill: {rank: 3}
    when: {output: "step 7 "}
  - kill: {node: node1}
    when: {output: "step 22 "}
checks:
  rank_zero_only: [checkpoints/last.pt, out/metrics.json]
  replicas: true
  metrics:
    # The reference runs as one process, with no faults.
    - published: {json: out/metrics.json, key: final_loss}
      equals: single_process
      tolerance: 1e-4
    # Starting again from nothing would end at the same loss too.
    - published: {json: out/metrics.json, key: resumed_from}
      equals: {at_least: 20}
# Four ranks start three times, so import torch only once.
warm: true
