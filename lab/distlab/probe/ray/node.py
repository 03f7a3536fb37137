"""Runs the real `ray start` on one node, less the services that only people look at."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from typing import Any

_HEAD_PATIENCE_S, _ANSWER_PATIENCE_S = 300, 20
_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")


def main() -> None:
    flags = json.loads(sys.argv[1])
    # The job's folder must not be able to shadow Ray's imports, as it cannot under the real command.
    del sys.path[0]
    from ray._private.node import Node
    from ray.scripts import scripts

    _leave_out_advice(scripts.cli_logger)
    if flags.get("include-dashboard"):
        # Without this file the dashboard asks the clouds' metadata services where it runs.
        with open(os.path.expanduser("~/ray_bootstrap_config.yaml"), "w") as file:
            file.write("{}\n")
    else:
        Node.start_api_server = lambda *_, **__: None
    if not flags.get("ray-client-server-port"):
        Node.start_ray_client_server = lambda *_, **__: None
    if "DISTLAB_RAY_DASHBOARD" not in os.environ:
        _leave_out_dashboard_agent()
    arguments = _as_arguments(flags | {"block": True}, scripts.start)
    if "address" in flags:
        _wait_for_head(flags["address"])
    scripts.cli(["start", *arguments], prog_name="ray")


def _leave_out_advice(logger: Any) -> None:
    """Ray's hints on what to type next would fill the screen. Warnings and errors still show."""

    def on_success(message: str, *_: Any, **__: Any) -> None:
        # The launcher waits for this line.
        if message.startswith("Ray runtime started"):
            print(message, flush=True)

    logger.success = on_success
    logger.print = logger.labeled_value = lambda *_, **__: None


def _as_arguments(flags: dict[str, Any], command: Any) -> list[str]:
    switches = {name for each in command.params if getattr(each, "is_flag", False) for name in each.opts}
    arguments = []
    for name, value in flags.items():
        if name == "labels" and isinstance(value, dict):
            value = ",".join(f"{key}={each}" for key, each in value.items())
        elif isinstance(value, list):
            value = ",".join(map(str, value))
        if f"--{name}" in switches:
            arguments += [f"--{name}"] if value else []
        elif value is not None:
            arguments.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return arguments


def _leave_out_dashboard_agent() -> None:
    """It is one more Python process for each node, and the raylet gives up if a busy machine starts it slowly."""
    from ray import _raylet
    from ray._private import services

    if not all(hasattr(_raylet, name) for name in ("persist_port", *_AGENT_PORTS)):
        return
    start_process = services.start_ray_process

    def start_without_agent(command: list[str], *args: Any, **kwargs: Any) -> Any:
        given = dict(word.split("=", 1) for word in command if "=" in word)
        if given.keys() >= {"--dashboard_agent_command", "--session_dir", "--node_id"}:
            # The raylet insists on a command, and lives only as long as it does.
            command = [*command, "--dashboard_agent_command=sleep 1000000000"]
            for name in _AGENT_PORTS:
                # This is how the agent of a minimal installation says that it serves nothing.
                _raylet.persist_port(given["--session_dir"], given["--node_id"], getattr(_raylet, name), -1)
        return start_process(command, *args, **kwargs)

    services.start_ray_process = start_without_agent


def _wait_for_head(address: str) -> None:
    """Ray would wait too, but in steps of several seconds."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + _HEAD_PATIENCE_S
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_PATIENCE_S).close()
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


if __name__ == "__main__":
    main()
