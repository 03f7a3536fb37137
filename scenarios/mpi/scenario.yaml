# Data-parallel least squares over mpi4py. The lab runs the real mpirun, which reaches node1 through ssh.
cluster:
  nodes: 2
jobs:
  train:
    launcher: mpirun
    ranks_per_node: 2
    command: python train.py
checks:
  rank_zero_only: [out]
  metrics:
    # The rows do not divide evenly, so a mean of the ranks' means would be wrong.
    - published: {json: out/metrics.json, key: loss}
      equals: {weighted_mean: {recorded: loss}}
    - published: {json: out/metrics.json, key: loss}
      equals: single_process
      tolerance: 1e-6
