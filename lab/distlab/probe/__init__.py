"""Runs inside each Python process of a job, and reports what only Python knows."""
