# The storage path is a folder on the head's own disk, and a trial on another node reports a checkpoint.
jobs:
  tune: {launcher: ray, command: python job.py}
expect: [rank-failed]
