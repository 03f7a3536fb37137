"""What happened in a run: its events, its result and the folder that stores them."""
