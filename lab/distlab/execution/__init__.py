"""Runs a scenario's jobs on a cluster, and records what they do."""
