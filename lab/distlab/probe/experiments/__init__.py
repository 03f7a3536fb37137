"""What checks change in a job for an experiment. It is installed only in their variants, never in the run itself."""
