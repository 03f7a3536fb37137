"""The `distlab` command."""

import gc


def main() -> None:
    # Imports make many objects and no garbage, and collecting at the usual rate, or on the way out, only costs time.
    gc.set_threshold(100_000)
    from distlab.cli.app import main

    try:
        main()
    finally:
        gc.freeze()
