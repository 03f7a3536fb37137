"""Runs the real torchrun. When it is done there is nothing to save, so it skips Python's slow shutdown."""

import os
import sys

if __name__ == "__main__":
    # The job's folder must not be able to shadow torchrun's imports, as it cannot under the real command.
    del sys.path[0]
    from torch.distributed.run import main

    main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
