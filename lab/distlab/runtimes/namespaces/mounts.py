"""Builds a node's file system, inside its own mount namespace."""

from __future__ import annotations

import contextlib
import os
import struct
from typing import Any

from distlab.agent.linux import kernel, syscalls

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))
}
# The new root is built over this folder, which every system has and nothing is needed from.
_STAGE = "/dev/pts"


def _mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind and kind.encode(), flags, os.fsencode(options)
    kernel.checked(kernel.libc.mount(*arguments), f"mounting {kind or source} on {target.removeprefix(_STAGE)}")


def stop_propagation() -> None:
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)


def _place(path: str, is_folder: bool = True) -> str:
    """Makes a mount point in the new root. A link on the way would lead into the caller's own files."""
    target = _STAGE + path
    if not os.path.realpath(target).startswith(_STAGE + "/"):
        raise OSError(f"{path} lies behind a symbolic link; name the folder that the link points to")
    os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
    return target


def _bind(source: str, path: str, is_read_only: bool = False) -> None:
    target = _place(path, os.path.isdir(source))
    _mount(source, target, flags=_BIND | _RECURSIVE)
    if is_read_only:
        attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        try:
            kernel.syscall(_MOUNT_SETATTR, _AT_CWD, os.fsencode(target), _AT_RECURSIVE, attributes, len(attributes))
        except OSError:
            # Before Linux 5.12. A remount must repeat the flags that it is not allowed to drop.
            locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _mount("none", target, flags=_BIND | _REMOUNT | _READ_ONLY | locked)


def make_disks(plan: dict[str, Any], scratch: str, owner: str) -> list[str]:
    """Makes a node's disks, or the shared ones. Returns those that could not be overlays, and are empty."""
    unseeded = []
    for disk in plan["mounts"]:
        if "name" not in disk or disk["shared"] != (owner == "shared"):
            continue
        folder = f"{scratch}/{owner}/{disk['name']}"
        os.makedirs(folder)
        if disk["lower"] and not _mount_overlay(disk["lower"], folder):
            unseeded.append(disk["path"])
    return unseeded


def _mount_overlay(lower: str, folder: str) -> bool:
    os.mkdir(f"{folder}.upper")
    os.mkdir(f"{folder}.work")
    # Without `volatile`, unmounting would sync the whole file system that holds the layers.
    options = f"lowerdir={lower},upperdir={folder}.upper,workdir={folder}.work,userxattr,volatile"
    try:
        _mount("overlay", folder, "overlay", options=options)
    except OSError:
        return False
    return True


def _begin_root(links: list[list[str]], shared_memory_bytes: int | None = None) -> None:
    _mount("tmpfs", _STAGE, "tmpfs", options="mode=755")
    for path, target in links:
        os.makedirs(os.path.dirname(_STAGE + path), exist_ok=True)
        os.symlink(target, _STAGE + path)
    _mount("proc", _place("/proc"), "proc")
    try:
        _mount("sysfs", _place("/sys"), "sysfs", _READ_ONLY)
    except OSError:
        _bind("/sys", "/sys", is_read_only=True)
    for name in _DEVICES:
        _bind(f"/dev/{name}", f"/dev/{name}")
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"{_STAGE}/dev/{name}")
    _mount("devpts", _place("/dev/pts"), "devpts", options="newinstance,ptmxmode=0666")
    size = f",size={shared_memory_bytes}" if shared_memory_bytes else ""
    _mount("tmpfs", _place("/dev/shm"), "tmpfs", options=f"mode=1777{size}")


def _enter_root() -> None:
    os.chdir(_STAGE)
    kernel.syscall(syscalls.NUMBERS["pivot_root"], b".", b".")
    kernel.checked(kernel.libc.umount2(b".", _DETACH), "detaching the caller's files")
    os.chdir("/")


def enter_node_root(plan: dict[str, Any], scratch: str, node: str) -> None:
    _begin_root(plan["links"], plan["shared_memory_bytes"].get(node))
    for device in [*plan["devices"], *plan["gpus"].get(node, [])]:
        _bind(device, device)
    for mount in plan["mounts"]:
        if "source" in mount:
            _bind(mount["source"], mount["path"], is_read_only=True)
        else:
            _bind(f"{scratch}/{'shared' if mount['shared'] else node}/{mount['name']}", mount["path"])
    _enter_root()


def enter_template_root(wanted: dict[str, Any]) -> None:
    """A template sees the system and no project. Python drops missing folders from its path, so they are made."""
    _begin_root(wanted["links"])
    for mount in wanted["mounts"]:
        _bind(mount["source"], mount["path"], is_read_only=True)
    for folder in ("/tmp", wanted["env"]["HOME"], *wanted["folders"]):
        with contextlib.suppress(OSError):
            _place(folder)
    _enter_root()
