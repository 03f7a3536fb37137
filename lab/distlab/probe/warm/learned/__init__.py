"""Learned imports: what a job imported last time is imported ahead, and kept out of sight until it asks again."""
