# The sampler is never told the epoch, so it shuffles every one alike.
jobs:
  train: {launcher: env, command: python broken.py}
warm: true
expect: [same-order]
