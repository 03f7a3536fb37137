"""Removes a cluster's containers, network, volume and folder: when it ends, or at the next start after a kill."""

import secrets
import shutil
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from support.images import CACHE

from kubernetes_cluster.commands import CommandError, run

# A file for each cluster, which its owner keeps locked.
_CLAIMS = CACHE / "kubernetes-clusters"


def label_of(name):
    return f"distlab-test-kubernetes={name}"


def default_folder_of(name):
    return CACHE / name


@contextmanager
def claimed_name():
    """A name for a new cluster. Whatever carries its label is removed at the end."""
    _CLAIMS.mkdir(parents=True, exist_ok=True)
    name = f"kubernetes-test-{secrets.token_hex(4)}"
    claim = FileLock(_CLAIMS / name)
    with FileLock(CACHE / "kubernetes-clusters.lock"):
        for path in _CLAIMS.iterdir():
            with suppress(Timeout, CommandError), FileLock(path, timeout=0):
                _remove(path.name)
        claim.acquire()
    try:
        yield name
    finally:
        try:
            _remove(name)
        finally:
            claim.release()


def _remove(name):
    labelled = ("--quiet", f"--filter=label={label_of(name)}")
    for container in run("docker", "ps", "--all", *labelled).split():
        # The engine may be removing it already.
        with suppress(CommandError):
            run("docker", "rm", "--force", "--volumes", container)
    for kind in ("network", "volume"):
        for each in run("docker", kind, "ls", *labelled).split():
            run("docker", kind, "rm", each)
    shutil.rmtree(default_folder_of(name), ignore_errors=True)
    (_CLAIMS / name).unlink(missing_ok=True)
