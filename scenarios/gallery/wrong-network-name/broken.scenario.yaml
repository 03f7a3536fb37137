# The nodes meet at a name that all can reach, but advertise their main names, which are on another network.
cluster:
  conditions: [{second-nic: {named: true}}]
jobs:
  train:
    launcher: torchrun
    options: {rdzv-backend: c10d}
    command: python broken.py
warm: true
hang_after: 5
expect: [unreachable]
