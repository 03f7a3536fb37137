"""Joins the parts: it plans runs, waits for room, runs them, judges them and stores them."""
