# The launch script exports a variable, which only the rank on its own node inherits.
jobs:
  train: {launcher: head, command: bash broken.sh}
expect: [unforwarded-variable]
