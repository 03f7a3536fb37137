"""Brings published metrics into the history, once the jobs have ended."""
