"""`ssh` between nodes: the client, and the session that stands in for a daemon."""
