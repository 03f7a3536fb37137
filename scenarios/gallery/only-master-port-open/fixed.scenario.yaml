# The firewall admits the kernel's range of random ports too.
cluster:
  conditions: [{firewall: [29500, 32768-60999]}]
jobs:
  train: {launcher: env, command: python job.py}
warm: true
hang_after: 5
