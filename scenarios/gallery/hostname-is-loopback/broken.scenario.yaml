# Gloo advertises what the node's own name resolves to, which is 127.0.1.1.
cluster:
  conditions: [loopback-hostname]
jobs:
  train: {launcher: env, command: python job.py}
warm: true
hang_after: 5
expect: [loopback-only]
