# A job with a second writer and a wrong mean, which the stored run beside this folder ran.
format: 1
cluster:
  nodes: 2
  shared: [data]
  conditions: [port-thief, {busy-ports: [8788]}]
jobs:
  store:
    command: python -m http.server 8000
    nodes: [node0]
    background: true
    ready: {port: 8000}
  train:
    command: python train.py
    ranks_per_node: 2
    after: store
    env: {LR: 1e-5}
checks:
  rank_zero_only: ["out/*.pt"]
  metrics:
    - published: {json: out/metrics.json, key: loss}
      equals: {weighted_mean: {output: 'own loss (\S+)'}, weight: {output: 'samples (\d+)'}}
  ports: {allowed: [29500, 8000]}
faults:
  - delay: {node: node0, ms: 5}
    when: {output: joined, job: train}
    for: 1
matrix:
  cluster.nodes: [1, 2]
timeout: 5m
