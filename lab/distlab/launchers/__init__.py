"""How a job's ranks start."""
