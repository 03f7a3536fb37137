# It resumes from the newest folder that has the index, which is written last.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python fixed.py}
checks: {resume: true}
warm: true
