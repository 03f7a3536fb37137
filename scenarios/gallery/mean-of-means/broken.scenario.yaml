# The ranks' mean losses are averaged, though they count different numbers of tokens.
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'loss (\S+)'}
      equals: {weighted_mean: {recorded: loss}}
warm: true
expect: [metric-mismatch]
