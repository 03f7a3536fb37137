# The rendezvous is static, and the interface is pinned.
cluster:
  conditions: [{second-nic: {named: true}}]
jobs:
  train:
    launcher: torchrun
    env: {GLOO_SOCKET_IFNAME: eth1}
    command: python job.py
warm: true
hang_after: 5
