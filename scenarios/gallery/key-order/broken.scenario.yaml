# Each rank reduces its metrics in the order in which it met them, so one is averaged with another.
jobs:
  train: {launcher: env, command: python broken.py}
checks:
  metrics:
    - published: {output: 'caption_loss (\S+)'}
      equals: {mean: {recorded: caption_loss}}
warm: true
expect: [metric-mismatch]
