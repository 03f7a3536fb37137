# Rank 0 logs its own shard's accuracy as the job's.
jobs:
  evaluate: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'accuracy (\S+)'}
      equals: single_process
warm: true
expect: [metric-mismatch]
