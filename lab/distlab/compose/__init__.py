"""Compose files that run a scenario's jobs without the lab."""
