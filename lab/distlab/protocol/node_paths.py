"""Where the lab's own files are in every node."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

LIBRARY = "/.distlab/lib"
"""On every job's PYTHONPATH. It holds the `distlab` package and the probe's `sitecustomize`."""
PACKAGE = f"{LIBRARY}/distlab"
RUN = "/.distlab/run"
BIN = "/.distlab/bin"
WITHHELD_NAMES = f"{RUN}/withheld"
"""The names of the caller's variables that the node was not given."""
ZONE = f"{RUN}/zone"
"""The names that the node's name server knows, in the form of a hosts file."""


def kit_command(python: str, module: str, library: str = LIBRARY) -> list[str]:
    """Runs `main()` of one of the lab's modules, quickly and untouched by the job's environment."""
    return [python, "-ISB", "-c", f"import sys; sys.path.append({library!r}); import {module} as m; m.main()"]


_NOT_ON_DISK = ("/dev/", "/proc/", "/sys/", "/.distlab/")
# Libraries name their shared memory so. A DataLoader makes such a file for each batch.
_SHARED_MEMORY = tuple(f"/dev/shm/{name}" for name in ("torch_", "sem.", "psm_", "pym-", "nccl-", "plasma", "__KMP_"))


def is_on_disk(path: str) -> bool:
    """Whether an absolute path can be a file of the job's."""
    if path.startswith("/dev/shm/"):
        return not path.startswith(_SHARED_MEMORY) or path.count("/") > 3
    return path.startswith("/") and not path.startswith(_NOT_ON_DISK) and "/__pycache__" not in path


def names_of(path: str, links: Collection[tuple[str, str]]) -> list[str]:
    """A resolved path, and then its other names through some links, each given with its target."""
    names = [path]
    for name in names:
        for link, target in links:
            # A link to one of its own parents gives names without end.
            if f"{name}/".startswith(f"{target}/") and not f"{name}/".startswith(f"{link}/") and len(names) < 20:
                if (other := link + name[len(target) :]) not in names:
                    names.append(other)
    return names
