# Global rank 0 builds the shared cache once.
cluster:
  shared: [cache]
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
