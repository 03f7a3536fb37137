"""The keeper owns a user namespace, in which it makes clusters and warm interpreters for labs.

    keeper (process 1) ── warden ── switch (process 1, has the bridge) ── agents (each process 1)
                       └─ templates

When a process 1 exits, the kernel kills all that is below it. Each exits when its line to the lab
closes, so nothing outlives a lab that is killed. Only a keeper that a lab has asked to stay waits for the next one.
This module needs only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from distlab.agent.linux import kernel
from distlab.agent.linux.netlink import UP, Netlink, mac_of
from distlab.agent.main import serve
from distlab.protocol.ledger import TEMPLATE_FD
from distlab.protocol.reports import Crashed
from distlab.protocol.wire import encode
from distlab.runtimes.namespaces import mounts
from distlab.runtimes.namespaces.reception import Reception

_BRIDGE, _FIRST_LINK = 2, 100
_TEMPLATE_SETS_KEPT = 4


def main() -> NoReturn:
    lab = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A lab under nohup, or in a script's background, ignores these, and the jobs must not inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _enter_user_namespace()
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_NET | kernel.NEW_PID)
        mounts.stop_propagation()
    except OSError as error:
        lab.send(str(error).encode())
        os._exit(1)
    keeper = _fork(lambda: _keep(lab))
    lab.close()
    os.waitpid(keeper, 0)
    os._exit(0)


def _fork(child: Callable[[], object], errors_to: socket.socket | None = None) -> int:
    if pid := os.fork():
        return pid
    try:
        child()
    except BaseException as error:
        if errors_to is not None:
            errors_to.send(str(error).encode() or repr(error).encode())
    finally:
        os._exit(0)


def _enter_user_namespace() -> None:
    """The caller keeps their ids. Root keeps everyone's, which only a process still outside can grant."""
    pid, uid, gid = os.getpid(), os.getuid(), os.getgid()
    gate, opener = os.pipe()

    def grant_all_ids() -> None:
        os.close(opener)
        os.read(gate, 1)
        for name in ("uid_map", "gid_map"):
            with open(f"/proc/self/{name}") as ours:
                spans = [line.split() for line in ours]
            _write(f"/proc/{pid}/{name}", "".join(f"{first} {first} {count}\n" for first, _, count in spans))

    helper = _fork(grant_all_ids) if uid == 0 else None
    try:
        kernel.unshare(kernel.NEW_USER)
    finally:
        os.close(opener)
        os.close(gate)
        if helper:
            os.waitpid(helper, 0)
    for name, own in (("uid_map", uid), ("gid_map", gid)):
        with open(f"/proc/self/{name}") as granted:
            if not granted.read():
                with contextlib.suppress(OSError):
                    _write("/proc/self/setgroups", "deny")
                _write(f"/proc/self/{name}", f"{own} {own} 1")


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _keep(lab: socket.socket) -> None:
    # The parent's is the id that people see, and that they end.
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    templates: dict[str, list[tuple[int, socket.socket]]] = {}
    reception = Reception(lab)
    for scratch, line in reception.clusters():
        try:
            _start_cluster(scratch, line, templates, reception.ledger)
        except (OSError, ValueError) as error:
            with contextlib.suppress(OSError):
                line.send(str(error).encode())
    for pid, _ in (template for each in templates.values() for template in each):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    # With SIGCHLD ignored, this returns once every warden has cleared its disks away.
    with contextlib.suppress(ChildProcessError):
        os.wait()
    # The labs' lines must close with this process, and not before.
    os._exit(0)


def _start_cluster(
    scratch: str, line: socket.socket, templates: dict[str, list[tuple[int, socket.socket]]], ledger: int | None
) -> None:
    with open(f"{scratch}/plan.json") as file:
        plan = json.load(file)
    fds: list[int] = []
    for wanted in plan.get("templates", ()):
        count = wanted.pop("count")
        key = json.dumps(wanted)
        running = templates[key] = [each for each in templates.pop(key, []) if _is_alive(each[1])]
        running += [_start_template(wanted, ledger) for _ in range(count - len(running))]
        fds += [template.fileno() for _, template in running[:count]]
        if len(templates) > max(_TEMPLATE_SETS_KEPT, len(plan["templates"])):
            # A template exits when the last cluster that uses it has gone too.
            for _, template in templates.pop(next(iter(templates))):
                template.close()
    _fork(lambda: _ward(plan, scratch, line, fds), line)


def _is_alive(template: socket.socket) -> bool:
    """One that sits idle with much memory is the first that the kernel kills."""
    poll = select.poll()
    poll.register(template, select.POLLHUP)
    if is_dead := poll.poll(0):
        template.close()
    return not is_dead


def _start_template(wanted: dict[str, Any], ledger: int | None) -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def become_template() -> None:
        os.dup2(theirs.fileno(), 0)
        os.dup2(1, 2)
        if ledger is not None:
            os.dup2(ledger, TEMPLATE_FD)
        kernel.close_all_but(set() if ledger is None else {TEMPLATE_FD})
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        kernel.unshare(kernel.NEW_MOUNTS)
        mounts.enter_template_root(wanted)
        kernel.keep_capabilities_across_exec()
        os.execve(wanted["argv"][0], wanted["argv"], wanted["env"])

    with theirs:
        return _fork(become_template), ours


def _ward(plan: dict[str, Any], scratch: str, line: socket.socket, templates: list[int]) -> None:
    kernel.close_all_but({line.fileno(), *templates})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    kernel.unshare(kernel.NEW_PID)
    os.waitpid(_fork(lambda: _switch(plan, scratch, line, templates), line), 0)
    shutil.rmtree(scratch, ignore_errors=True)


def _switch(plan: dict[str, Any], scratch: str, line: socket.socket, templates: list[int]) -> None:
    kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_NET)
    _keep_ipv6_to_loopback()
    Netlink().add_bridge("switch", _BRIDGE)
    unseeded = mounts.make_disks(plan, scratch, "shared")
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    for index, name in enumerate(plan["addresses"]):
        ours, theirs = socket.socketpair()
        kernel.unshare(kernel.NEW_PID)
        _fork(lambda: _node(plan, scratch, index, name, ours, unseeded, templates))  # noqa: B023
        kernel.setns(own_pids)
        socket.send_fds(line, [name.encode()], [theirs.fileno()])
        ours.close()
        theirs.close()
    line.recv(1)


def _node(
    plan: dict[str, Any],
    scratch: str,
    index: int,
    name: str,
    stream: socket.socket,
    unseeded: list[str],
    templates: list[int],
) -> None:
    kernel.close_all_but({stream.fileno(), *templates})
    os.dup2(1, 2)
    try:
        _plug_in(index, plan["addresses"][name], plan["prefix"])
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_UTS | kernel.NEW_IPC)
        socket.sethostname(plan["hostnames"][name])
        unseeded = unseeded + mounts.make_disks(plan, scratch, name)
        mounts.enter_node_root(plan, scratch, name)
    except OSError as error:
        stream.sendall(encode(Crashed(reason=str(error))))
        return
    serve(stream.fileno(), stream.fileno(), unseeded, templates)


def _plug_in(index: int, address: str, prefix: int) -> None:
    switch = Netlink()
    kernel.unshare(kernel.NEW_NET)
    _keep_ipv6_to_loopback()
    link = _FIRST_LINK + index
    with open("/proc/self/ns/net") as namespace:
        switch.add_veth(f"port{index}", "eth0", bridge=_BRIDGE, peer_index=link, peer_namespace=namespace.fileno())
    switch.close()
    own = Netlink()
    own.set_link(1, UP)
    own.set_link(link, UP, mac=mac_of(address))
    own.add_address(link, address, prefix)
    own.close()
    with contextlib.suppress(OSError):
        _write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def _keep_ipv6_to_loopback() -> None:
    """Link-local addresses would flood the bridge with announcements, and Docker's nodes have none."""
    with contextlib.suppress(OSError):
        _write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")
