# The remote command sets the variable itself.
jobs:
  train: {launcher: head, command: bash fixed.sh}
