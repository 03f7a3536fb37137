"""The `metrics` check, and its forms of `equals`."""
