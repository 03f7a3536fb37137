"""Scenario files as tests, the `lab` fixture, and tests that run on every rank."""
