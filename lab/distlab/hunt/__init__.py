"""`distlab hunt`: the search for the smallest cluster on which a job fails.

Only `running.py` and `repro.py` start clusters or touch files. The rest works on plain values.
"""
