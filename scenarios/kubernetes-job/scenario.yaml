# An Indexed Job of two pods under torchrun, with no Kubernetes. `distlab run job.yaml` runs the manifest alone.
manifest: job.yaml
checks:
  rank_zero_only: [/checkpoints]
