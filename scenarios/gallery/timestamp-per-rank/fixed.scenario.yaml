# Rank 0 names the run's folder, and tells the others.
cluster:
  shared: [runs]
  conditions: [{clock-skew: {seconds: 60}}]
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'logging to runs/(\d+)'}
      equals: every_rank
      tolerance: 0
warm: true
