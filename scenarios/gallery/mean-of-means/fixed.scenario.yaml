# The global sum is divided by the global count.
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'loss (\S+)'}
      equals: {weighted_mean: {recorded: loss}}
warm: true
