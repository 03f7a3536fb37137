"""Starts Ray's nodes, and watches its driver and workers."""
