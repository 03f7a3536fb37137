# One rank has a batch more, and waits for gradients while the others wait at the end of the epoch.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [hang]
