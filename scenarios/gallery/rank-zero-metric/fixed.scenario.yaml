# Sums and counts are reduced before rank 0 logs.
jobs:
  evaluate: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'accuracy (\S+)'}
      equals: single_process
warm: true
