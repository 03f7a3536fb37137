"""Python imports this at start-up in every process of a job, through a link on PYTHONPATH."""

from distlab.probe import startup

startup.on_interpreter_start()
