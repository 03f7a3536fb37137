# A job that sets itself up from Slurm's variables. `python train.py` also runs it as one process.
cluster:
  nodes: 2
  shared: [rendezvous]
jobs:
  train:
    launcher: slurm
    ranks_per_node: 2
    command: python train.py
checks:
  rank_zero_only: [logs]
  metrics:
    - published: {tensorboard: logs, key: train/loss/mse}
      equals: {mean: {recorded: mse}, window: 5}
    - published: {tensorboard: logs, key: train/loss/mae}
      equals: {mean: {recorded: mae}, window: 5}
    - published: {output: 'step (?P<step>\d+)/.* train/loss/mse (?P<value>\S+)'}
      equals: {mean: {recorded: mse}, window: 5}
  ports:
    allowed: [16500, 23456]
warm: [torch.utils.tensorboard]
# The port is given or not, and the default one is free or taken.
matrix:
  jobs.train.env.MASTER_PORT: [null, 23456]
  cluster.conditions: [null, [{busy-ports: {ports: [16500], node: node0}}]]
