# One peer's clock is ten seconds off, and hivemind allows three.
cluster:
  conditions: [{clock-skew: {seconds: 10}}]
jobs:
  peers: {launcher: hivemind, command: python job.py}
warm: [hivemind]
expect: [rank-failed]
