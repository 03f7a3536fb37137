# With no collective in the way the error shows at once, and the empty batch is dealt with.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
hang_after: 5
