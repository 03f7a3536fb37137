# `max_failures` allows for the loss, and the trial resumes from its checkpoint on another node.
cluster:
  shared: [results]
jobs:
  tune:
    launcher: ray
    command: python fixed.py
    # Ray notices the loss within seconds, and not after a minute.
    env: {RAY_health_check_initial_delay_ms: 0, RAY_health_check_period_ms: 1000, RAY_health_check_failure_threshold: 3}
faults:
  - kill: {node: node1}
    when: {output: "saved step 1"}
