"""The `run` check: why a job failed, or why the lab cannot tell."""
