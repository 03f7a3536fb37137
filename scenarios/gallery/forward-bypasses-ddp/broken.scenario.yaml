# The loss comes from the module inside the wrapper, so no gradient is ever averaged.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [replica-drift]
