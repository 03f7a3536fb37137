"""Runs the README's `make` commands, and its server for the manual, as they are printed.

They run in the checkout, whose set-up is done, so they fetch nothing. test_tutorial.py runs the README's audit, and
tests/test_installation.py its `pip install`.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.manual import CHECKOUT, blocks_of, readme_command, readme_commands

# What the `make test` and the pytest around this test would hand down.
INHERITED = ("MAKE", "MFLAGS", "ARGS", "JOBS", "PYTEST_", "DISTLAB_RUNTIME")
# The server takes port 8000, so it gets a network of its own.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
READER = """
import fcntl, socket, struct, subprocess, sys, urllib.request
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP))
server = subprocess.Popen(sys.argv[1], shell=True, stdout=subprocess.PIPE, text=True)
address = server.stdout.readline().partition("(")[2].partition(")")[0]
print(urllib.request.urlopen(address + "start/first-audit.html").read().decode())
"""


def run(command, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    env |= {"VENV": sys.prefix, "PATH": f"{sysconfig.get_path('scripts')}:{env['PATH']}", **variables}
    done = subprocess.run(
        command, shell=isinstance(command, str), cwd=CHECKOUT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_each_command_of_the_readme_has_its_test():
    assert {language for _, language, _ in blocks_of(CHECKOUT / "README.md")} == {"sh", "console"}
    tested = ("make scenario-ddp", "make test", "make docs", "python -m http.server", "pip install")
    assert sorted(map(readme_command, tested)) == sorted(readme_commands())


@pytest.mark.needs("installed", "namespaces")
def test_make_scenario_ddp_passes():
    output = run(readme_command("make scenario-ddp"))
    assert "scenarios/ddp/scenario.yaml" in output
    assert " 1 passed " in output


@pytest.mark.needs("installed")
def test_make_test_runs_the_suite():
    """One test stands for the suite, which would otherwise start inside itself."""
    chosen = f"tests/cli/test_readme.py::{test_each_command_of_the_readme_has_its_test.__name__}"
    assert " 1 passed " in run(readme_command("make test"), PYTEST_ADDOPTS=chosen)


@pytest.mark.needs("installed", "unshare")
def test_make_docs_builds_the_site_that_the_server_serves():
    shutil.rmtree(CHECKOUT / "site", ignore_errors=True)
    run(readme_command("make docs"))
    page = run(
        [*ALONE, "python", "-c", READER, readme_command("python -m http.server")], PYTHONUNBUFFERED="1", no_proxy="*"
    )
    assert "Your first audit" in page
