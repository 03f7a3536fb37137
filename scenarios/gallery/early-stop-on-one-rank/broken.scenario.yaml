# Each rank decides by its own score when to stop.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [left-early]
