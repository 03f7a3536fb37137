# The job resumes from the newest folder, whether or not its save came to an end.
cluster: {shared: [out]}
jobs:
  train: {launcher: env, command: python broken.py}
checks: {resume: true}
warm: true
expect: [torn-checkpoint]
