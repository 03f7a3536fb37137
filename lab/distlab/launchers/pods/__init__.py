"""Starts the pods of a Kubernetes manifest, as their operator and the kubelet would."""
