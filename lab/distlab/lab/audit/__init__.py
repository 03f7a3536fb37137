"""Runs a scenario that has the key `audit`."""
