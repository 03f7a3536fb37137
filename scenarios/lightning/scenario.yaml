# A Lightning Trainer with DDP across nodes. The script runs once on each node and starts that node's ranks.
cluster:
  nodes: 2
jobs:
  train:
    launcher: per-node
    ranks_per_node: 2
    command: python train.py --nodes $NNODES --devices $NPROC_PER_NODE
checks:
  rank_zero_only: ["logs/**/telemetry.json", "logs/**/*.ckpt", "logs/**/metrics.csv"]
  metrics:
    # The validation shards differ in size, so only a mean weighted by batch size is right.
    - published: {csv: "logs/**/metrics.csv", key: val_loss}
      equals: {weighted_mean: {recorded: val_loss}}
    - published: {csv: "logs/**/metrics.csv", key: train_loss}
      equals: {mean: {recorded: train_loss}}
  ports:
    allowed: [29500]
