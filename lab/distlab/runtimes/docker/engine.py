"""Reaching the Docker engine, and the labels that mark what a run made in it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound
from docker.utils import kwargs_from_env

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.docker.remote_engine import EngineProxy
from distlab.runtimes.parallel import WORKERS, in_parallel
from distlab.runtimes.scratch import Scratch, is_alive, owner

ENGINE_ERRORS = (DockerException, OSError)
_PATIENCE_S, _REMOVAL_S = 120, 60
_RUN_LABEL, _OWNER_LABEL, _SCRATCH_LABEL = "distlab.run", "distlab.owner", "distlab.scratch"


class _Client(docker.APIClient):
    """The SDK's low-level client, which makes one request where the high-level one makes several."""

    proxy: EngineProxy | None = None
    caller: Caller
    """Whose engine it is. The `docker` command finds the same one from these variables."""

    def close(self) -> None:
        super().close()
        if self.proxy:
            self.proxy.close()


def connect(caller: Caller) -> Any:
    """Finds the engine as the `docker` command does: by DOCKER_HOST, or else by the current context."""
    where, proxy = "the default socket", None
    try:
        settings = kwargs_from_env(environment=dict(caller.variables))
        if "base_url" not in settings:
            settings = ContextAPI.kwargs_from_context(environment=dict(caller.variables)) | settings
        where = settings.get("base_url") or where
        if where.startswith("ssh:") or (settings.get("tls") and not where.startswith("unix:")):
            proxy = EngineProxy(caller)
            settings = {"base_url": proxy.url}
        client = _Client(max_pool_size=WORKERS, timeout=_PATIENCE_S, **settings)
    except ENGINE_ERRORS as error:
        if proxy:
            complaint = proxy.complaint()
            proxy.close()
            raise LabError(f"no engine answers at {where}: {complaint or error}") from None
        if "Permission denied" in str(error):
            raise LabError(f"this user may not use the engine at {where}; join the `docker` group") from None
        raise LabError(f"no engine answers at {where}; install Docker and start it, or set DOCKER_HOST") from None
    client.proxy, client.caller = proxy, caller
    return client


def explain(error: Exception) -> str:
    return str(error.explanation) if isinstance(error, APIError) else f"the engine stopped answering ({error})"


def labels_of(scratch: Scratch) -> dict[str, str]:
    return {_RUN_LABEL: scratch.id, _OWNER_LABEL: owner(), _SCRATCH_LABEL: str(scratch.path)}


def remove_run(api: Any, scratch: Scratch) -> None:
    _remove_labelled(api, f"{_RUN_LABEL}={scratch.id}", lambda _: True)


def remove_dead_runs(api: Any) -> list[str]:
    return _remove_labelled(api, f"{_OWNER_LABEL}={owner()}", lambda labels: not is_alive(Path(labels[_SCRATCH_LABEL])))


def _remove_labelled(api: Any, label: str, is_chosen: Callable[[dict[str, str]], bool]) -> list[str]:
    def chosen(found: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        return [each for each in found or [] if is_chosen(each["Labels"])]

    def remove_container(container: dict[str, Any]) -> str:
        deadline = time.monotonic() + _REMOVAL_S
        while True:
            try:
                api.remove_container(container["Id"], v=True, force=True)
                break
            except NotFound:
                break
            except APIError:
                # The engine is removing it already, because its agent has exited, or is still starting it.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        return f"container {container['Names'][0].lstrip('/')}"

    def remove_volume(volume: dict[str, Any]) -> str:
        with contextlib.suppress(NotFound):
            api.remove_volume(volume["Name"])
        return f"volume {volume['Name']}"

    filters = {"label": label}
    removed = in_parallel(remove_container, chosen(api.containers(all=True, filters=filters)))
    return removed + in_parallel(remove_volume, chosen(api.volumes(filters=filters)["Volumes"]))
