# Tasks that start together each set up one repository, and give up on its soft lock while another holds it.
cluster:
  shared: [repo]
jobs:
  tasks: {launcher: env, command: python broken.py}
warm: true
expect: [rank-failed]
