# Each rank looks for a new file by itself, and one that cannot see it yet skips a broadcast.
cluster:
  shared: [out]
  conditions: [{slow-disk: {seconds: 3}}]
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [hang, read-race]
