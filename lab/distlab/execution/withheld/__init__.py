"""Whether a process failed for want of something that the caller has and the nodes were not given.

This looks at the caller's machine, which a check may not do. So its answers go into the history.
"""
