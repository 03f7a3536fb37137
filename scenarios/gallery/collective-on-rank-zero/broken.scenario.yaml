# A hook that runs on rank 0 alone reads `trainer.log_dir`, which is a broadcast.
jobs:
  train: {launcher: env, command: python broken.py}
warm: [lightning]
hang_after: 5
expect: [hang]
