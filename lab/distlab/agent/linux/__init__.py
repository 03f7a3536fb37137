"""The kernel's interfaces that Python's standard library lacks."""
