"""Runs the real torchrun, without two costs that only slow the nodes which share this machine's cores."""

import os
import sys


def _name_callers_cheaply() -> None:
    """The rendezvous calls `inspect.stack()` for each line that it could log. Under `python -m` that searches
    every module, which on a busy machine takes so long that one node's writes always lose to another's."""
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    dynamic_rendezvous.get_method_name = lambda depth=2: sys._getframe(depth).f_code.co_name


if __name__ == "__main__":
    # The job's folder must not be able to shadow torchrun's imports, as it cannot under the real command.
    del sys.path[0]
    from torch.distributed.run import main

    _name_callers_cheaply()
    main()
    # There is nothing to save, so skip Python's slow shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
