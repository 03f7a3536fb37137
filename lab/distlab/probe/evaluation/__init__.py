"""Follows what a job publishes, and in an experiment holds its weights fixed."""
