# ZeRO stage 2 under DeepSpeed's own launcher. Its fused Adam wants GPUs, so they are simulated.
cluster:
  nodes: 2
  gpus: simulated
  shared: [out]
jobs:
  train:
    launcher: deepspeed
    ranks_per_node: 2
    command: python train.py --deepspeed_config zero2.json
checks:
  # Every rank saves its own part of the optimizer, and one saves the rest.
  rank_zero_only: [out/latest, "out/*/*model_states.pt", out/metrics.json]
  metrics:
    - published: {json: out/metrics.json, key: loss}
      equals: {mean: {recorded: loss}}
