# The folder has the same name at each start.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python fixed.py}
checks: {resume: true}
warm: true
