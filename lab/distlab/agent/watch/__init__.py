"""Turns the jobs' system calls into events."""
