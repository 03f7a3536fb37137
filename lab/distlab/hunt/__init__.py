"""`distlab hunt`: the search for the smallest cluster on which a job fails.

Only `trial_runner.py` and `repro.py` start clusters or touch files. The rest works on plain values.
"""
