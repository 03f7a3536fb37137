"""A running cluster, whichever runtime made it: what its nodes hold, and how the lab talks to them."""
