# The repository is set up beforehand, and tasks wait their turn for the lock.
cluster:
  shared: [repo]
jobs:
  tasks: {launcher: env, command: python fixed.py}
warm: true
