"""What to run: the scenario model, its loading and its matrix."""
