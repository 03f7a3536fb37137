# A worker node dies under a trial, which resumes on the other node from its checkpoint in S3.
cluster:
  nodes: 2
jobs:
  s3:
    command: python s3.py --host 0.0.0.0 --port 9000
    nodes: [node0]
    background: true
    ready: {port: 9000}
  tune:
    launcher: ray
    after: s3
    command: >-
      env AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing
      python experiment.py --storage s3://experiments --trials 2 --max-failures 1
      --trial-seconds 6 --checkpoint-seconds 1
    env:
      AWS_ENDPOINT_URL: http://node0:9000
      AWS_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: true
      # The head gives a node up after five missed health checks, by default 3 s apart.
      RAY_health_check_period_ms: 500
faults:
  # The first checkpoint is of step 4.
  - kill: {node: node1}
    when: {output: step 6 on node1}
checks:
  rank_zero_only: [{path: out/report.json, job: tune}]
  metrics:
    - published: {json: out/report.json, key: trial_states.TERMINATED}
      equals: 2
    - published: {json: out/report.json, key: trials_resumed}
      equals: 1
    - published: {json: out/report.json, key: best_score}
      equals: {max: {tune: /tmp/ray, key: score}}
    - published: {tune: /tmp/ray, key: step, at: last}
      equals: 24
