# The rendezvous is static, and the interface is pinned.
cluster:
  conditions: [{second-nic: {named: true}}]
jobs:
  train:
    launcher: torchrun
    command: python fixed.py
warm: true
hang_after: 5
