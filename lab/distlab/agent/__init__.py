"""Process 1 of each node: it starts, watches and disturbs processes. It needs only the standard library."""
