# A Hugging Face Trainer with Aim's distributed callback: rank 0 owns the run, and workers send it their system metrics.
cluster:
  nodes: 2
jobs:
  train:
    launcher: torchrun
    ranks_per_node: 2
    command: python train.py
    env: {AIM_PORT: 8788}
matrix:
  # Whether one rank of each node reports, or every rank.
  jobs.train.env.WORKERS_ONLY_ON_RANK_0: [1, 0]
checks:
  # A second run would be a second writer in the repository.
  rank_zero_only: [out/aim_info.json, out/.aim]
  metrics:
    - published: {json: out/aim_info.json, key: world_size}
      equals: {count: {recorded: is_reporting}}
    # Every worker that reports is in the run, with every sample that it sent.
    - published: {json: out/aim_info.json, key: workers}
      equals: {sum: {recorded: is_reporting}}
    - published: {json: out/aim_info.json, key: worker_samples}
      equals: {count: {recorded: cpu}, over: all}
    # The summary is what the repository holds.
    - published: {json: out/aim_info.json, key: metrics.avg, where: {name: loss, context: {}}}
      equals: {mean: &loss {aim: out, key: loss, context: {}, skip_nan: true}, over: steps}
    - published: {json: out/aim_info.json, key: metrics.min, where: {name: loss, context: {}}}
      equals: {min: *loss, over: steps}
    - published: {json: out/aim_info.json, key: metrics.max, where: {name: loss, context: {}}}
      equals: {max: *loss, over: steps}
    - published: {json: out/aim_info.json, key: metrics.avg, where: {name: __system__cpu, context.rank: 2}}
      equals: {mean: {recorded: cpu, rank: 2}, over: steps}
  ports:
    allowed: [29500, 8788]
# These take far longer to import than the job takes to run.
warm: [transformers.trainer, transformers.models.bert.modeling_bert, aim.distributed_hugging_face]
