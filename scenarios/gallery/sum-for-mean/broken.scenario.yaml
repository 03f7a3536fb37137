# Every metric is added up over the ranks, also one that is a mean already.
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'reward (\S+)'}
      equals: {mean: {recorded: reward}}
warm: true
expect: [metric-mismatch]
