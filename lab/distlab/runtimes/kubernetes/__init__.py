"""Nodes as pods of a real Kubernetes cluster. `boot`, `node`, `overlay` and `scout` run in the pods."""
