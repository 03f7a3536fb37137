"""Finds out, with two small pods, what an image holds, whom it may run as, and whether network policies hold."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.interrupts import uninterrupted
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


class Details(NamedTuple):
    """What takes longer to find out, and is not needed until the nodes' pods run."""

    files: bytes
    """The lab's own, compiled and packed."""
    image_id: str
    is_open: bool
    """A pod reached what its network policy forbade."""


@dataclass(frozen=True)
class Survey:
    system: System
    details: Future[Details]
    """It is done when the two pods have been removed."""
    kept_in: Path | None = None
    """The file that it was read from, if it is an earlier lab's."""
    give_up: Callable[[], None] = lambda: None


def survey(place: Place, image: str, caller: Caller, tell: Callable[[str], None]) -> Survey:
    sources, api, details = kit.source_files(), place.api, Future[Details]()
    key = repr((api.settings.host, api.namespace, image, place.template)).encode() + b"".join(sources.values())
    file = kit.cache_file(caller, hashlib.sha256(key).hexdigest())
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        if 0 <= time.time() - file.stat().st_mtime < _KEPT_FOR_S:
            description, variables, *rest = marshal.loads(file.read_bytes())
            details.set_result(Details(*rest))
            return Survey(_system_of(image, description, variables), details, file)
    tell(f"looking at the image {image} in a pod")

    def finish(removal: contextlib.ExitStack) -> None:
        try:
            with removal:
                compiled, is_open = next(answers)
                image_id = states.container_of(pods.state_of("scout")).get("imageID", "")
            found = Details(pack(sources | compiled), image_id, is_open)
            # Variables from Secrets must not be stored.
            if not any(each in repr(place.template.container) for each in ("valueFrom", "envFrom")):
                kit.keep(file, marshal.dumps((description, variables, *found)))
            details.set_result(found)
        except Exception as error:
            details.set_exception(error)

    with contextlib.ExitStack() as undo:
        pods, answers, description, variables = _look_inside(place, image, pack(sources), caller, tell, undo)
        with uninterrupted():
            threading.Thread(target=finish, args=(undo.pop_all(),), name="distlab survey").start()
    return Survey(_system_of(image, description, variables), details, give_up=pods.hang_up)


def _system_of(image: str, description: dict[str, Any], variables: dict[str, str]) -> System:
    own = {name: each for name, each in variables.items() if name not in _NOT_THE_IMAGES and "KUBERNETES_" not in name}
    if description["user"][0]:
        # A volume's own folder is root's, and git refuses a checkout that is another user's.
        own = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"} | own
    return kit.image_system(image, own, description)


def _look_inside(
    place: Place, image: str, files: bytes, caller: Caller, tell: Callable[[str], None], undo: contextlib.ExitStack
) -> tuple[Pods, Iterator[Any], dict[str, Any], dict[str, str]]:
    """The pods and the scout's further answers, then the image's description and its variables."""
    refusals = []
    undo.callback((scratch := Scratch(caller)).remove)
    powers = _allowed_powers(Pods(place, scratch), place, image)
    for python in kit.PYTHONS:
        pods = Pods(place, scratch)
        plans = {
            name: PodPlan(name, image, python, powers, is_fenced=name == "scout") for name in ("scout", "outsider")
        }
        try:
            pods.start(plans, lambda: files, False, tell)
            with contextlib.ExitStack() as removal:
                removal.callback(pods.remove, waits=False)
                pods.run("outsider", _SCOUT, None, None)
                next(_answers(pods.streams["outsider"]))
                pods.run("scout", _SCOUT, kit.DESCRIBING, pods.address_of("outsider"))
                output, variables = next(answers := _answers(pods.streams["scout"]))
                description = kit.read_description(python, output)
                undo.push(removal.pop_all())
            return pods, answers, description, variables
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


def _answers(stream: ExecStream) -> Iterator[Any]:
    data = bytearray()
    while True:
        while len(data) < (end := 4 + int.from_bytes(data[:4], "big")):
            if not (more := stream.read()):
                raise LabError("the look at the image was given up")
            data += more
        yield marshal.loads(data[4:end])
        del data[:end]
