# Small versions of the shapes at which Tune is known to strain, with the function trainable on a shared disk.
cluster:
  nodes: 2
  shared: [results]
jobs:
  tune:
    launcher: ray
    command: python experiment.py --storage results --reuse-actors --budget-seconds 300
checks:
  rank_zero_only: [out/report.json]
  metrics:
    - published: {json: out/report.json, key: trial_states.TERMINATED}
      equals: {count: {tune: results}}
    - published: {json: out/report.json, key: best_score}
      equals: {max: {tune: results, key: score}}
    - published: {json: out/report.json, key: best_checkpoint_step}
      equals: {max: {tune: results, key: step}}
    - published: {json: out/report.json, key: time_taken}
      equals: {at_most: 300}
matrix:
  jobs.tune.command:
    # Many short trials.
    - python experiment.py --reuse-actors --trials 24 --trial-seconds 0.25
    # A high rate of results.
    - python experiment.py --reuse-actors --results-per-second 100 --trial-seconds 2 --checkpoint-seconds 2
    # Large checkpoints.
    - python experiment.py --reuse-actors --trials 2 --checkpoint-bytes 20000000
