# The storage path is on a disk that all nodes share.
cluster:
  shared: [results]
jobs:
  tune: {launcher: ray, command: python job.py}
