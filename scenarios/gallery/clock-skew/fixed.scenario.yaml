# The clocks are within a second of each other.
cluster:
  conditions: [{clock-skew: {seconds: 0.5}}]
jobs:
  peers: {launcher: hivemind, command: python job.py}
warm: [hivemind]
