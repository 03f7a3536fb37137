# Each metric says how it is reduced.
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'reward (\S+)'}
      equals: {mean: {recorded: reward}}
warm: true
