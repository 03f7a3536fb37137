"""Nodes that are Docker containers. None is privileged, and none is on a network of the engine's."""
