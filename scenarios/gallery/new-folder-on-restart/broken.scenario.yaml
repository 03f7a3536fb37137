# Each start numbers a new folder, and looks for its checkpoint in there.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python broken.py}
checks: {resume: true}
warm: true
expect: [not-resumed]
