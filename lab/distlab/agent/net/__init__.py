"""A node's network: its links, its relay and its name server."""
