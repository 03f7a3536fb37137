"""Checks of training itself."""
