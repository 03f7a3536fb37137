# Predictions and labels are gathered, and the correlation is computed once.
jobs:
  evaluate: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'correlation (\S+)'}
      equals: single_process
warm: true
