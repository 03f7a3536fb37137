# The firewall admits the master port alone, and Gloo connects the ranks on random ones.
cluster:
  conditions: [{firewall: [29500]}]
jobs:
  train: {launcher: env, command: python job.py}
warm: true
hang_after: 5
expect: [unreachable]
