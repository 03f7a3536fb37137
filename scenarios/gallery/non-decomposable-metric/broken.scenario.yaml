# The mean of the shards' correlations is not the correlation of the whole set.
jobs:
  evaluate: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'correlation (\S+)'}
      equals: single_process
warm: true
expect: [metric-mismatch]
