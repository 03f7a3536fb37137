# Every rank opens an Aim run of its own.
cluster:
  shared: [tracking]
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  rank_zero_only: [tracking]
warm: true
expect: [non-zero-writer]
