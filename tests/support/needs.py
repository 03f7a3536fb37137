"""What tests need of the machine. A test whose need is not met is left out, and the summary says so.

A test says `@pytest.mark.needs("docker")`, or a helper that it calls says `require("docker")`.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from distlab.cluster.conditions import find_faketime

TOOLS = Path(__file__).parents[2] / ".tools/bin"
LEFT_OUT = "left out, for want of "


def program(name):
    return shutil.which(name, path=f"{TOOLS}:{os.environ.get('PATH', '')}:/usr/sbin")


def python_with(package):
    """The Python of an environment that `make install` lays over this one, for a package that must stay apart."""
    return Path(sys.prefix, "with", package, "bin/python")


def _layer(package):
    return f"{package}, which `make install` adds", lambda: (python_with(package).parents[1] / ".ready").exists()


def _runtime_works(name):
    """It does not ask the lab, so that a fault of the lab's fails tests and leaves none out."""
    if name == "namespaces":
        unshare = "import ctypes; exit(ctypes.CDLL(None).unshare(0x10000000) or ctypes.CDLL(None).unshare(0x40020000))"
        return _succeeds(sys.executable, "-c", unshare)
    import docker

    try:
        return docker.from_env().ping()
    except (docker.errors.DockerException, OSError):
        return False


def _succeeds(*argv):
    return bool(argv[0]) and subprocess.run(argv, capture_output=True).returncode == 0


def _has_current_compose():
    compose = program("docker-compose")
    return compose and not subprocess.getoutput(f"'{compose}' version --short").lstrip("v").startswith("1.")


def _programs(*names):
    return lambda: all(map(program, names))


def _library(name):
    return lambda: importlib.util.find_spec(name)


# Each with what to tell the user, and how to find out.
_NEEDS = {
    "docker": ("a Docker engine, and the docker command", lambda: program("docker") and _runtime_works("docker")),
    "namespaces": ("user namespaces; see `distlab doctor`", lambda: _runtime_works("namespaces")),
    "unshare": ("unshare, and user namespaces", lambda: program("unshare") and _runtime_works("namespaces")),
    "base-images": (
        "root, debootstrap and micromamba, which make the base images",
        lambda: os.getuid() == 0 and _programs("debootstrap", "micromamba")(),
    ),
    "root": ("root, which can give files to other users and groups", lambda: os.getuid() == 0),
    "fuse": ("/dev/fuse, open to this user", lambda: os.access("/dev/fuse", os.R_OK | os.W_OK)),
    "compose": ("docker-compose 2 or later", _has_current_compose),
    "actionlint": ("actionlint", _programs("actionlint")),
    "chromium": ("chromium", lambda: program("chromium") or program("google-chrome")),
    "debuggers": ("gdb and strace", _programs("gdb", "strace")),
    "git": ("git, and a checkout", lambda: _succeeds(program("git"), "-C", Path(__file__).parent, "rev-parse")),
    "libfaketime": ("libfaketime", find_faketime),
    "sshd": ("ssh and sshd", _programs("ssh", "ssh-keygen", "sshd")),
    "pdsh": ("pdsh", _programs("pdsh")),
    "openssl": ("openssl", _programs("openssl")),
    "kubernetes": (
        "the Kubernetes client, and a kernel with time namespaces",
        lambda: _library("kubernetes")() and os.path.exists("/proc/self/ns/time"),
    ),
    "cc": ("a C compiler", _programs("gcc")),
    "openmpi": _layer("openmpi"),
    "mpich": _layer("mpich"),
    "deepspeed": _layer("deepspeed"),
    "hydra": _layer("hydra"),
    "installed": (
        "an environment that `make install` has brought up to date",
        lambda: _succeeds(program("make"), "--question", "-C", TOOLS.parents[1], "install", f"VENV={sys.prefix}"),
    ),
    "submitit": ("submitit", _library("submitit")),
    "torch": ("torch", _library("torch")),
    "pyarrow": ("pyarrow", _library("pyarrow")),
    "jax": ("jax", _library("jax")),
    "aim": ("aim, which stops at Python 3.12", _library("aim")),
    "hivemind": ("hivemind, which stops at Python 3.12", _library("hivemind")),
}


@cache
def _is_met(need):
    return bool(_NEEDS[need][1]())


running = SimpleNamespace(is_fast=False)


def require(*needs):
    assert not (needs and running.is_fast), f"this test needs {needs[0]}, so it is not fast: mark it with `needs`"
    for need in needs:
        if not _is_met(need):
            pytest.skip(LEFT_OUT + _NEEDS[need][0])


def use_python_with(package, monkeypatch):
    """From now on, the test's nodes have that package and its programs."""
    require(package)
    monkeypatch.setenv("DISTLAB_PYTHON", str(python_with(package)))
