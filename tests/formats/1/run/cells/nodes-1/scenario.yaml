format: 1
project: /home/user/project
cluster:
  nodes: 1
  shared: [data]
  private: []
  mounts: []
  hide: []
  conditions:
    - port-thief
    - busy-ports:
        ports: [8788]
  gpus: auto
  image: "distlab-test-base:torch"
  build: null
jobs:
  store:
    launcher: per-node
    command: python -m http.server 8000
    options: {}
    ranks_per_node: 1
    nodes: [node0]
    env: {}
    pass_env: []
    after: null
    background: true
    ready:
      port: 8000
      output: null
    until: null
    independent: false
  train:
    launcher: torchrun
    command: python train.py
    options: {}
    ranks_per_node: 2
    nodes: null
    env:
      LR: "1e-5"
    pass_env: []
    after: store
    background: false
    ready: null
    until: null
    independent: false
checks:
  rank_zero_only:
    - path: "out/*.pt"
      job: null
  metrics:
    - published:
        json: out/metrics.json
        csv: null
        tensorboard: null
        aim: null
        wandb: null
        tune: null
        output: null
        recorded: null
        key: loss
        step: null
        where: null
        context: null
        rank: null
        job: null
        at: null
        skip_nan: false
      equals:
        mean: null
        weighted_mean:
          json: null
          csv: null
          tensorboard: null
          aim: null
          wandb: null
          tune: null
          output: 'own loss (\S+)'
          recorded: null
          key: null
          step: null
          where: null
          context: null
          rank: null
          job: null
          at: null
          skip_nan: false
        sum: null
        min: null
        max: null
        count: null
        source: null
        single_process: null
        every_rank: null
        number: null
        at_most: null
        at_least: null
        over: null
        weight:
          json: null
          csv: null
          tensorboard: null
          aim: null
          wandb: null
          tune: null
          output: 'samples (\d+)'
          recorded: null
          key: null
          step: null
          where: null
          context: null
          rank: null
          job: null
          at: null
          skip_nan: false
        divided_by: null
        window: null
        gaps: null
      at: null
      tolerance: 1e-05
      abs_tolerance: null
  ports:
    allowed: [29500, 8000]
  replicas: false
faults:
  - kill: null
    pause: null
    restart: null
    partition: null
    loss: null
    delay:
      node: node0
      ms: 5.0
    bandwidth: null
    disk-full: null
    when:
      output: joined
      rank: null
      file: null
      after: null
      job: train
    for: 1.0
accept: []
expect: null
until: null
matrix: {}
warm: false
timeout: 300.0
hang_after: 20.0
