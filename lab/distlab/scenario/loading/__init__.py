"""From files, options and dicts to a scenario, and back."""
