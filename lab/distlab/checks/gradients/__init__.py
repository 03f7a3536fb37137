"""`gradients`: the step on N ranks is the step of one process on the same samples."""
