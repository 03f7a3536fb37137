# A timed Ray Tune experiment whose checkpoints go to S3. Copy this folder to start a scenario of your own.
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
    # `env` in the command gives the driver alone the credentials, so it has to pass them on.
    command: >-
      env AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing
      python experiment.py --storage s3://experiments --trials 4 --budget-seconds 300
    env:
      AWS_ENDPOINT_URL: http://node0:9000
      AWS_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: true
      TEST_OUTPUT_JSON: out/report.json
checks:
  rank_zero_only: [{path: out/report.json, job: tune}]
  metrics:
    - published: {json: out/report.json, key: trial_states.TERMINATED}
      equals: 4
    # With remote storage, the trials' own results are read from the copy that Tune keeps on the driver's node.
    - published: {json: out/report.json, key: trial_states.TERMINATED}
      equals: {count: {tune: /tmp/ray, where: {status: TERMINATED}}}
    - published: {json: out/report.json, key: best_score}
      equals: {max: {tune: /tmp/ray, key: score}}
    - published: {json: out/report.json, key: best_checkpoint_step}
      equals: {max: {tune: /tmp/ray, key: step}}
    - published: {json: out/report.json, key: nodes_used}
      equals: 2
    - published: {json: out/report.json, key: time_taken}
      equals: {at_most: 300}
