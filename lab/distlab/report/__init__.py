"""A run as people and CI systems read it."""
