# Every rank reads `trainer.log_dir`, and rank 0 alone uses it.
jobs:
  train: {launcher: env, command: python fixed.py}
warm: [lightning]
hang_after: 5
