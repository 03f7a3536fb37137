# Each rank looks for a new file by itself, and one whose node has cached it as missing skips a broadcast.
cluster:
  shared: [out]
  conditions: [nfs]
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
hang_after: 5
expect: [hang, stale-view]
