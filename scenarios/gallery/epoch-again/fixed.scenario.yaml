# The job resumes with the epoch after the saved one.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python fixed.py}
checks: {resume: true}
warm: true
