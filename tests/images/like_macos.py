"""Runs the `distlab` command in a Python from which what only Linux has is gone."""

import os
import re
import resource
import select
import signal
import socket
import sys
import time

# These choose a platform's code as they load, and macOS's is not installed here.
import ctypes, docker, pydantic, rich.console, ssl, subprocess, sysconfig, typer, uuid, zoneinfo  # noqa: E401, F401  # isort: skip

ONLY_LINUX = {
    os: "sched_.*affinity|memfd_create|pidfd_open|pipe2|eventfd.*|splice|copy_file_range|posix_fa.*|.*xattr|setns|"
    "unshare|fdatasync|[gs]etres[ug]id|getrandom|waitid|O_(PATH|TMPFILE|DIRECT|NOATIME)|CLONE_.*|MFD_.*",
    socket: "AF_(NETLINK|PACKET)|SO_(PEERCRED|PASSCRED|MARK)|SCM_CREDENTIALS|MSG_CMSG_CLOEXEC|SOCK_(CLOEXEC|NONBLOCK)",
    select: "epoll|EPOLL.*",
    signal: "SIGRT.*|SIGPWR|pidfd_send_signal|sigtimedwait|sigwaitinfo",
    resource: "prlimit",
    time: "CLOCK_BOOTTIME",
}


def refuse_linux(event, arguments):
    is_access = event in ("open", "os.listdir", "os.scandir")
    if is_access and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])
    if event == "ctypes.dlopen" and arguments[0] is None:
        raise AssertionError("the lab's own process called into libc")


if __name__ == "__main__":
    for module, pattern in ONLY_LINUX.items():
        for name in filter(re.compile(pattern).fullmatch, dir(module)):
            delattr(module, name)
    del sys.modules["tempfile"]  # It has noted O_TMPFILE, and loads again without.
    sys.addaudithook(refuse_linux)
    sys.platform = "darwin"
    from distlab.cli import main

    main()
