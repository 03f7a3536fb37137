# All ranks reduce their metrics in sorted order.
jobs:
  train: {launcher: env, command: python fixed.py}
checks:
  metrics:
    - published: {output: 'caption_loss (\S+)'}
      equals: {mean: {recorded: caption_loss}}
warm: true
