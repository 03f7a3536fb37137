"""Turns Kubernetes manifests into a scenario."""
