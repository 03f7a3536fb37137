# Every rank makes the folder, which asks the server.
cluster:
  shared: [out]
  conditions: [nfs]
jobs:
  train: {launcher: env, command: python fixed.py}
warm: true
