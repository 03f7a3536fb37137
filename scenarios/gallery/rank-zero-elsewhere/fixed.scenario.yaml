# The output goes to a shared disk, so it does not matter where rank 0 runs.
cluster:
  shared: [out]
  conditions: [shuffled-ranks]
jobs:
  train:
    launcher: torchrun
    options: {rdzv-backend: c10d}
    command: python train.py
  publish: {launcher: env, nodes: [node0], command: python publish.py, after: train}
warm: true
