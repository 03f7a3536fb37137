# Rank 0 opens files that the other ranks wrote on their own nodes' disks.
jobs:
  evaluate: {launcher: env, command: python broken.py}
warm: true
expect: [missing-on-node]
