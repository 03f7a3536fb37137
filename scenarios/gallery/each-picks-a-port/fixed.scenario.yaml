# The port is chosen once, before the launch.
jobs:
  train: {launcher: env, command: python fixed.py, env: {MASTER_PORT: 12910}}
warm: true
hang_after: 5
