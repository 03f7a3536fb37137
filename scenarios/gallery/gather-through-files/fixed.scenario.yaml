# The results travel in a collective.
jobs:
  evaluate: {launcher: env, command: python fixed.py}
warm: true
