# Gloo is told which interface to use.
cluster:
  conditions: [loopback-hostname]
jobs:
  train: {launcher: env, command: python job.py, env: {GLOO_SOCKET_IFNAME: eth0}}
warm: true
hang_after: 5
