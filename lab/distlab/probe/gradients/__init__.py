"""The experiments of `gradients`: ranks hand over their samples, and one process steps on them."""
