# Each rank names the run's folder by its own clock.
cluster:
  shared: [runs]
  conditions: [{clock-skew: {seconds: 60}}]
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'logging to runs/(\d+)'}
      equals: every_rank
      tolerance: 0
warm: true
expect: [metric-mismatch]
