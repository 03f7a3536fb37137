"""Work that the workers of pytest-xdist do once between them."""

import json
import os

from filelock import FileLock


def once(tmp_path_factory, name, make):
    """What `make(folder)` returns, which must be plain values. The folder is new, and not made yet."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not (stored := folder.with_suffix(".json")).exists():
            stored.write_text(json.dumps(make(folder)))
    return json.loads(stored.read_text())
