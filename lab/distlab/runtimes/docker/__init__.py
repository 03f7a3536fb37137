"""Nodes that are Docker containers. Nothing is pulled, and no container is privileged."""
