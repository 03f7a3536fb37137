"""Where the lab's own files are in every node."""

LIBRARY = "/.distlab/lib"
"""On every job's PYTHONPATH. It holds the `distlab` package and the probe's `sitecustomize`."""
PACKAGE = f"{LIBRARY}/distlab"
RUN = "/.distlab/run"
BIN = "/.distlab/bin"
WITHHELD_NAMES = f"{RUN}/withheld"
"""The names of the caller's variables that the node was not given."""


def kit_command(python: str, module: str, library: str = LIBRARY) -> list[str]:
    """Runs `main()` of one of the lab's modules, quickly and untouched by the job's environment."""
    return [python, "-ISB", "-c", f"import sys; sys.path.append({library!r}); import {module} as m; m.main()"]
