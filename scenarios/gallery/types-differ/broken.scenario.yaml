# A rank with nothing to add up has an integer zero, and so takes the others' floats for integers.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [collective-mismatch]
