"""Prints where the Python that runs this file keeps its parts. It is run by path, and imports no distlab."""

import site
import sys


def _editable_folders() -> list[str]:
    """setuptools keeps some editable installs off the path, in a finder that maps names to folders."""
    finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    return [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]


if __name__ == "__main__":
    description = {
        "executable": sys.executable,
        "prefixes": [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix],
        "path": sys.path[1:] + _editable_folders(),
        "user_base": site.getuserbase() if site.ENABLE_USER_SITE else None,
    }
    # To import json would double the time that this takes.
    print(ascii(description))
