# Plain PyTorch DDP under torchrun. Copy this folder to start a scenario of your own.
cluster:
  nodes: 2
jobs:
  train:
    launcher: torchrun
    ranks_per_node: 2
    command: python train.py
checks:
  rank_zero_only: ["out/*.pt", out/metrics.json]
  metrics:
    # The validation set does not divide evenly, so a mean of the ranks' means would be wrong.
    - published: {json: out/metrics.json, key: val_loss}
      equals: {weighted_mean: {recorded: val_loss}}
    - published: {json: out/metrics.json, key: train.mse}
      equals: {mean: {recorded: mse}}
    - published: {json: out/metrics.json, key: train.mae}
      equals: {mean: {recorded: mae}}
    # One process with the same global batch learns the same model, up to the order of its sums.
    - published: {json: out/metrics.json, key: val_loss}
      equals: single_process
      tolerance: 1e-4
  ports:
    allowed: [29500]
  # These two need no settings. They run the job again, and compare its step and its results with one process's.
  gradients: true
  evaluation: true
