"""Conditions and faults, written once above both runtimes."""
