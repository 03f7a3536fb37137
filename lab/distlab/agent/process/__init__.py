"""Starts a node's processes, follows them, and carries what they say."""
