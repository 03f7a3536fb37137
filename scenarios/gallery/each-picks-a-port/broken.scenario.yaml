# Every process chooses a master port for itself.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [rendezvous-mismatch]
