"""Runs inside a user's image: prints what the lab must know of it, and compiles the lab's own files there.

It may meet a Python that is too old, and must get far enough to say so: it imports no distlab.
"""

import compileall
import glob
import importlib
import json
import os
import site
import sys

_FAKETIME = ("/usr/lib/*/faketime", "/usr/lib*/faketime", "/usr/local/lib/faketime")

if __name__ == "__main__":
    lacking = []
    for module in ("ctypes", "fcntl", "resource", "termios"):
        try:
            importlib.import_module(module)
        except ImportError:
            lacking.append(module)
    user_base = site.getuserbase() if os.path.isdir(site.getusersitepackages()) else None
    description = {
        "version": sys.version_info[:2],
        "lacking": lacking,
        "executable": sys.executable,
        "prefixes": [sys.prefix, sys.base_prefix] + ([user_base] if user_base else []),
        "path": [path for path in sys.path[1:] if os.path.isdir(path)],
        "user_base": user_base,
        "user": [os.getuid(), os.getgid()],
        "faketime": [path for folder in _FAKETIME for path in glob.glob(folder + "/libfaketime.so.1")],
    }
    print("\nDESCRIPTION " + json.dumps(description), flush=True)
    # Every Python process of a job imports the probe, and would otherwise compile it first.
    for folder in sys.argv[1:]:
        compileall.compile_dir(folder, quiet=2)
