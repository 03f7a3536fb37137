# Each attempt has a fresh store.
jobs:
  train:
    launcher: torchrun
    options: {max-restarts: 1, monitor-interval: 0.1}
    env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}
    command: python job.py
faults:
  - kill: {rank: 1}
    when: {output: step 0, rank: 1}
warm: true
hang_after: 10
