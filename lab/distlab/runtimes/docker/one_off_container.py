"""Runs one short command in an image, to learn something about it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distlab.runtimes.docker import engine
from distlab.runtimes.scratch import Scratch

_PATIENCE_S = 300


@dataclass(frozen=True)
class ContainerExit:
    container: str
    status: int
    output: str


def command_settings(argv: list[str], has_gpus: bool = False) -> dict[str, Any]:
    """Runs just this command, whatever the image would do by itself."""
    return {
        "entrypoint": argv,
        "working_dir": "/",
        "healthcheck": {"Test": ["NONE"]},
        # CUDA images ask for every GPU, and get them where NVIDIA's runtime is the engine's default.
        "environment": {} if has_gpus else {"NVIDIA_VISIBLE_DEVICES": "void"},
        "use_config_proxy": False,
    }


@contextlib.contextmanager
def one_off_container(
    api: Any, image: str, argv: list[str], files: bytes = b"", user: str = "", **host: Any
) -> Iterator[ContainerExit]:
    """Unpacks a tar archive and runs the command, with no network. Raises APIError if it cannot start."""
    with contextlib.ExitStack() as undo:
        # As for a cluster: if the lab is killed, the next run removes what bears this folder's mark.
        scratch = Scratch(api.caller)
        undo.callback(scratch.remove)
        undo.callback(engine.remove_run, api, scratch)
        container = api.create_container(
            image,
            name=f"distlab-{scratch.id}-one-off",
            user=user,
            labels=engine.labels_of(scratch),
            network_disabled=True,
            host_config=api.create_host_config(network_mode="none", log_config={"type": "json-file"}, **host),
            **command_settings(argv, has_gpus=bool(host)),
        )["Id"]
        if files:
            api.put_archive(container, "/", files)
        api.start(container)
        status = api.wait(container, timeout=_PATIENCE_S)["StatusCode"]
        yield ContainerExit(container, status, api.logs(container).decode(errors="replace"))
