"""A set of pods, from their making to their removal, each with a stream to its process 1."""

from __future__ import annotations

import contextlib
import marshal
import secrets
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from distlab.base.errors import LabError
from distlab.base.interrupts import uninterrupted
from distlab.runtimes.kubernetes import objects, states
from distlab.runtimes.kubernetes.api import Api, Refused
from distlab.runtimes.kubernetes.lease import Lease
from distlab.runtimes.kubernetes.objects import PodPlan
from distlab.runtimes.kubernetes.stream import ExecStream
from distlab.runtimes.kubernetes.template import VARIABLE, WAIT_VARIABLE, Json, Template
from distlab.runtimes.kubernetes.watching import PodWatch
from distlab.runtimes.parallel import WORKERS
from distlab.runtimes.scratch import Scratch

# kubelet tries a failed pull again after ten seconds.
_PATIENCE_S = {"unscheduled": 120.0, "starting": 600.0, "failing": 20.0, "hopeless": 0.0}
_WORTH_TELLING_S, _STATUS_LAG_S, _OWN_END_S, _REMOVAL_S = 4, 8, 5, 15
# It stays until the pod ends, since the stream would end with it, and under a name that `pkill python` spares.
_HANDING_OVER = f"""
import _socket, _struct, os, time
line = _socket.socket(_socket.AF_UNIX)
while line.connect_ex({objects.LINE!r}):
    time.sleep(0.01)
line.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _struct.pack("3i", 0, 1, 2))])
try:
    os.execvp("sleep", ["sleep", "2000000000"])
except OSError:
    time.sleep(2e9)
"""


class NoRoom(LabError):
    """There may be some once other runs have ended."""


class OverQuota(NoRoom):
    pass


class PodEnded(LabError):
    def __init__(self, message: str, termination: Json) -> None:
        super().__init__(message)
        self.termination = termination


@dataclass(frozen=True)
class Place:
    """Where pods are made, and how."""

    api: Api
    template: Template
    wait_s: float | None
    """How long a pod may take to start, if the user has said."""


def pack(value: object) -> bytes:
    """As `boot.py` reads it."""
    data = zlib.compress(marshal.dumps(value, 4), 1)  # type: ignore[arg-type]
    return len(data).to_bytes(4, "big") + data


class Pods:
    def __init__(self, place: Place, scratch: Scratch) -> None:
        self._place, self._api = place, place.api
        self._run = secrets.token_hex(6)
        self._selector = f"{objects.RUN_LABEL}={self._run}"
        self._watch = PodWatch(self._api, self._selector, self._break_off_the_lost)
        self._lease = Lease(self._api, self._run, scratch, self._watch.fail)
        self.claim_name = self._lease.name
        self.streams: dict[str, ExecStream] = {}

    def _name(self, node: str) -> str:
        return f"{self._lease.name}-{node}"

    def state_of(self, node: str) -> Json:
        return self._watch.pods[self._name(node)]

    def address_of(self, node: str) -> str:
        if not (address := states.address_of(self.state_of(node))):
            raise LabError("the cluster's pods have no IPv4 address, and the lab needs one")
        return address

    def try_out(self, plan: PodPlan) -> None:
        """Raises Refused if the cluster would not take such a pod. Nothing is made."""
        body = objects.pod(plan, self._run, self._place.template)
        body["metadata"]["name"] = self._lease.name
        try:
            self._api.create("pods", body, dryRun="All", fieldValidation="Strict")
        except Refused as error:
            is_malformed = error.status in (400, 422) and "denied" not in error.said
            if is_malformed and self._place.template != Template():
                raise LabError(f"{error}; see the template that {VARIABLE} names") from None
            if not error.is_for_quota:
                raise

    def start(
        self, plans: dict[str, PodPlan], files: Callable[[], bytes], has_claim: bool, tell: Callable[[str], None]
    ) -> None:
        """Returns when each has the packed files, and waits for `run`. If it raises, nothing is left."""
        bodies = {node: objects.pod(plan, self._run, self._place.template) for node, plan in plans.items()}
        # A pod waits only so long for the lab, so none may queue behind the uploads to others.
        makers, greeters = ThreadPoolExecutor(WORKERS), ThreadPoolExecutor(len(plans))
        try:
            self._lease.take(next(iter(bodies.values())))
            self._create("networkpolicies", objects.network_policy(self._run), self._lease.name)
            if not all(plan.is_fenced for plan in plans.values()):
                self._create("networkpolicies", objects.welcoming_policy(self._run), f"{self._lease.name}-others")
            if has_claim:
                self._create("persistentvolumeclaims", objects.claim(self._place.template), self.claim_name)
            self._watch.start()
            made = [makers.submit(self._create, "pods", body, self._name(node)) for node, body in bodies.items()]
            self._await(list(plans), made, lambda node: greeters.submit(self._greet, node, plans[node], files), tell)
        except BaseException:
            with uninterrupted():
                makers.shutdown(cancel_futures=True)
                greeters.shutdown(wait=False, cancel_futures=True)
                self.remove()
            raise
        makers.shutdown()
        greeters.shutdown()

    def run(self, node: str, module: str, *arguments: object) -> None:
        """Has process 1 call a module's `main`."""
        with contextlib.suppress(ConnectionError):
            self.streams[node].write(pack((module, arguments)))

    def _create(self, kind: str, body: Json, name: str) -> None:
        try:
            self._api.create(kind, self._lease.owned(body, name), fieldValidation="Strict")
        except Refused as error:
            raise OverQuota(f"the namespace's quota is used up: {error}") if error.is_for_quota else error from None

    def _await(
        self,
        nodes: list[str],
        made: list[Future[None]],
        greet: Callable[[str], Future[None]],
        tell: Callable[[str], None],
    ) -> None:
        greetings: dict[str, Future[None]] = {}
        since: dict[tuple[str, str], float] = {}
        began = time.monotonic()
        while True:
            waits = []
            for node in nodes:
                pod = self._watch.pods.get(self._name(node))
                if pod and (cause := self._why_over(node)):
                    raise PodEnded(f"the pod of {node} {cause}", states.termination_of(pod))
                if node not in greetings and pod and states.is_running(pod):
                    greetings[node] = greet(node)
                elif node not in greetings or not greetings[node].done():
                    wait = states.wait_of(pod) if pod else states.Wait("unscheduled", "is being made")
                    if states.NO_PROGRAM in wait.words:  # CRI-O says so here, and containerd in the pod's end.
                        raise PodEnded(wait.words, {"reason": "StartError", "message": wait.words})
                    self._require_patience(node, wait, since.setdefault((node, wait.kind), time.monotonic()))
                    waits.append(f"the pod of {node} {wait.words}")
            done = [future.result() for future in (*made, *greetings.values()) if future.done()]
            if self._watch.failure:
                raise self._watch.failure
            if len(done) == 2 * len(nodes):
                return
            tell(f"waiting: {waits[0]}" if waits and time.monotonic() - began > _WORTH_TELLING_S else "")
            self._watch.wait_for_news(0.2 if waits else 0.02)

    def _require_patience(self, node: str, wait: states.Wait, since: float) -> None:
        patience_s, chosen_s = _PATIENCE_S[wait.kind], self._place.wait_s
        is_only_slow = wait.kind in ("unscheduled", "starting")
        if chosen_s is not None:
            patience_s = chosen_s if is_only_slow else min(patience_s, chosen_s)
        if time.monotonic() - since < patience_s:
            return
        message = f"the pod of {node} {wait.words}"
        if is_only_slow:
            message = f"after {patience_s:g} s {message}"
        if warning := self._last_warning(self._name(node) if wait.kind != "unscheduled" else self.claim_name):
            message += f"; {warning}" * (warning[-60:] not in message)
        message += f". {WAIT_VARIABLE} sets how many seconds the lab waits" * is_only_slow
        raise (NoRoom if wait.kind == "unscheduled" else LabError)(message)

    def _last_warning(self, name: str) -> str:
        """Only events say why a volume is not there, or what a registry answered."""
        with contextlib.suppress(LabError):
            events = self._api.call("GET", "events", patience_s=5, fieldSelector=f"involvedObject.name={name}")["items"]
            telling = [x for x in events if x["type"] == "Warning" or x["involvedObject"]["kind"] != "Pod"]
            messages = [x.get("message", "") for x in telling if x["involvedObject"]["kind"] != "Job"]
            return " ".join(max(messages, key=len, default="").split())[:500]
        return ""

    def _greet(self, node: str, plan: PodPlan, files: Callable[[], bytes]) -> None:
        command = [plan.python, "-ISB", "-c", _HANDING_OVER]
        try:
            stream = ExecStream(self._api, self._name(node), objects.CONTAINER, command, partial(self._why_lost, node))
            self.streams[node] = stream
            if stream.receive():
                stream.write(files())
                return
            complaint = stream.errors or stream.status or "it was closed at once"
        except Refused as error:
            if error.status in (401, 403):
                raise
            complaint = str(error)
        except OSError as error:
            complaint = str(error)
        # If the pod has ended, that is the better reason, and `_await` gives it.
        self._watch.wait(lambda: self._why_over(node), _STATUS_LAG_S)
        if not self._why_over(node):
            raise LabError(f"no stream to the pod of {node} could be opened: {complaint.strip()[-300:]}")
        raise PodEnded(f"the pod of {node} {self._why_over(node)}", states.termination_of(self.state_of(node)))

    def _why_over(self, node: str) -> str | None:
        is_gone = self._name(node) in self._watch.gone
        return states.why_ended(self.state_of(node)) or ("was deleted" if is_gone else None)

    def _break_off_the_lost(self) -> None:
        """The stream of a pod on a dead machine would never end by itself."""
        for node, stream in self.streams.copy().items():
            if self._watch.failure or self._name(node) in self._watch.gone or self._is_being_taken(node):
                stream.break_off()

    def _is_being_taken(self, node: str) -> bool:
        pod = self.state_of(node)
        return bool(pod["metadata"].get("deletionTimestamp")) or pod["status"].get("reason") is not None

    def _why_lost(self, node: str) -> str:
        if errors := self.streams[node].errors.strip():
            return f"the agent of {node} died: {errors}"
        self._watch.wait(lambda: self._why_over(node), _STATUS_LAG_S)
        if self._watch.failure:
            return str(self._watch.failure)
        cause, end = self._why_over(node), states.termination_of(self.state_of(node))
        # An agent ends in good order when its stream does.
        if cause is None or (end.get("exitCode") == 0 and not states.why_taken(self.state_of(node))):
            return f"the stream to the pod of {node} was dropped, on the way to the API server or behind it"
        return f"the pod of {node} {cause}"

    def hang_up(self) -> None:
        """Each pod then ends by itself."""
        for stream in self.streams.copy().values():
            stream.close()

    def remove(self, waits: bool = True) -> None:
        """What it cannot remove has ended all the same, and goes when the lease runs out."""
        self.hang_up()
        watch, patience_s = self._watch, 2 if self._watch.failure else _REMOVAL_S
        with contextlib.suppress(LabError):
            try:
                if waits and len(self.streams) == len(watch.pods):
                    # A pod that has ended is removed at once.
                    watch.wait(lambda: all(map(states.has_ended, watch.pods.values())), _OWN_END_S)
                self._api.call("DELETE", "pods", patience_s=patience_s, labelSelector=self._selector)
                # Until they are gone they count against the next run's quota.
                watch.wait(lambda: watch.gone >= watch.pods.keys(), _REMOVAL_S * waits)
            finally:
                self._lease.end(patience_s)
        watch.stop()
