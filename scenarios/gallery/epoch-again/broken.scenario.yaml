# The checkpoint holds the epoch that has just ended, and the job resumes with that one.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python broken.py}
checks: {resume: true}
warm: true
expect: [resume-mismatch]
