"""The `distlab` command."""

import gc

from distlab.cli import interrupts


def main() -> None:
    interrupts.exit_at_once()
    # Imports make many objects and no garbage, and collecting at the usual rate, or on the way out, only costs time.
    gc.set_threshold(100_000)
    from distlab.cli.app import main

    try:
        main()
    finally:
        gc.freeze()
