import os
import subprocess
import sys

import pytest


@pytest.fixture
def busy_cores():
    """Keeps every core busy for as long as the test runs, and no longer than this process."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in os.sched_getaffinity(0)]
    yield
    for spinner in spinners:
        spinner.kill()
        spinner.wait()
