"""Stops a job at its `until`, once every rank has got as far and none is saving a file."""
