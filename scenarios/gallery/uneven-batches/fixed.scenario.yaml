# DDP's join context stands in for the ranks that have run out.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
hang_after: 5
