# Each rank divides by its own number of tokens, so those of a rank with short sequences weigh more.
jobs:
  train: {launcher: env, command: python broken.py}
checks: {gradients: true}
warm: true
expect: [gradient-mismatch]
