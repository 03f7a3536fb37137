# One rank raises on an empty batch, and its handler starts a collective, so the error shows as a hang.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [hang]
