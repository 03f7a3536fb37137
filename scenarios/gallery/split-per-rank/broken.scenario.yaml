# The split draws from a stream that is seeded by rank, so each rank holds out other samples.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [split-leak]
