"""Adds the user's code to findings. Only a run that has findings imports this."""
