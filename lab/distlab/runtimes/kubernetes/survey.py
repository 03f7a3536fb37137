"""Finds out, with two small pods, what an image holds, whom it may run as, and whether network policies hold."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distlab.base.caller import Caller
from distlab.runtimes import kit
from distlab.runtimes.base import System
from distlab.runtimes.kubernetes import states
from distlab.runtimes.kubernetes.api import Refused
from distlab.runtimes.kubernetes.objects import PodPlan, Powers
from distlab.runtimes.kubernetes.pods import Place, PodEnded, Pods, pack
from distlab.runtimes.kubernetes.stream import ExecStream
from distlab.runtimes.scratch import Scratch

_KEPT_FOR_S = 3600
ORDINARY_USER = 1000
_SCOUT = f"{__package__}.scout"
# The kubelet's own, which are about one pod.
_NOT_THE_IMAGES = ("HOSTNAME", "HOME", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Survey:
    system: System
    files: bytes
    """The lab's own, compiled and packed."""
    image_id: str
    is_open: bool
    """A pod reached what its network policy forbade."""
    kept_in: Path | None
    """The file that it was read from, if it is an earlier lab's."""


def survey(place: Place, image: str, caller: Caller, tell: Callable[[str], None]) -> Survey:
    sources, api = kit.source_files(), place.api
    key = repr((api.settings.host, api.namespace, image, place.template)).encode() + b"".join(sources.values())
    file = kit.cache_file(caller, hashlib.sha256(key).hexdigest())
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        if 0 <= time.time() - file.stat().st_mtime < _KEPT_FOR_S:
            return _survey_of(image, *marshal.loads(file.read_bytes()), kept_in=file)
    tell(f"looking at the image {image} in a pod")
    found = _look_inside(place, image, sources, caller, tell)
    # Variables from Secrets must not be stored.
    if not any(each in repr(place.template.container) for each in ("valueFrom", "envFrom")):
        kit.keep(file, marshal.dumps(found))
    return _survey_of(image, *found, kept_in=None)


def _survey_of(
    image: str,
    description: dict[str, Any],
    variables: dict[str, str],
    files: bytes,
    image_id: str,
    is_open: bool,
    *,
    kept_in: Path | None,
) -> Survey:
    own = {name: each for name, each in variables.items() if name not in _NOT_THE_IMAGES and "KUBERNETES_" not in name}
    if description["user"][0]:
        # A volume's own folder is root's, and git refuses a checkout that is another user's.
        own = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"} | own
    return Survey(kit.image_system(image, own, description), files, image_id, is_open, kept_in)


def _look_inside(
    place: Place, image: str, sources: dict[str, bytes], caller: Caller, tell: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, str], bytes, str, bool]:
    refusals = []
    with contextlib.ExitStack() as undo:
        undo.callback((scratch := Scratch(caller)).remove)
        powers = _allowed_powers(Pods(place, scratch), place, image)
        for python in kit.PYTHONS:
            pods = Pods(place, scratch)
            plans = {
                name: PodPlan(name, image, python, powers, is_fenced=name == "scout") for name in ("scout", "outsider")
            }
            try:
                pods.start(plans, pack(sources), False, tell)
                with contextlib.ExitStack() as removal:
                    removal.callback(pods.remove, waits=False)
                    pods.run("outsider", _SCOUT, None, None)
                    _answer(pods.streams["outsider"])
                    pods.run("scout", _SCOUT, kit.DESCRIBING, pods.address_of("outsider"))
                    output, variables, compiled, is_open = _answer(pods.streams["scout"])
                    image_id = states.container_of(pods.state_of("scout")).get("imageID", "")
                return kit.read_description(python, output), variables, pack(sources | compiled), image_id, is_open
            except kit.UnfitPython as error:
                refusals.append(str(error))
            except PodEnded as error:
                said = error.termination.get("message", "").strip()
                if error.termination.get("reason") not in ("Error", "StartError", "ContainerCannotRun"):
                    raise
                if states.NO_PROGRAM not in said:
                    refusals.append(f"{python} failed: {said[-300:]}")
    raise kit.no_python(f"the image {image}", refusals)


def _allowed_powers(pods: Pods, place: Place, image: str) -> Powers:
    """The image's own user, unless the template names another or the cluster allows no root."""
    uid, gid = place.template.setting("runAsUser"), place.template.setting("runAsGroup")
    if uid is None and not place.template.setting("runAsNonRoot"):
        try:
            pods.try_out(PodPlan("scout", image, kit.PYTHONS[0], Powers(None)))
            return Powers(None)
        except Refused as error:
            if not error.is_for_policy:
                raise
    uid = ORDINARY_USER if uid is None else uid
    pods.try_out(PodPlan("scout", image, kit.PYTHONS[0], powers := Powers((uid, uid if gid is None else gid))))
    return powers


def _answer(stream: ExecStream) -> Any:
    data = bytearray()
    while len(data) < 4 or len(data) < 4 + int.from_bytes(data[:4], "big"):
        data += stream.read()
    return marshal.loads(data[4:])
