"""Digests each DDP model's parameters after every optimizer step, and talks to no other rank.

The `replica-digest` events of one `model` number form a series. The first events name the parameters,
with their digests at the start. In the later ones, `digests` has two entries of `WIDTH` hex digits an item:
"*" holds the whole model's digest after each step since the last event, and "#", if present, each
parameter's digest after the last of them. A stack is sent only when the step's call site has changed.
"""

from __future__ import annotations

import os
import sys
import time

from distlab.probe.channel import emit, stack_of
from distlab.probe.patching import after_call, before_call, guarded, when_imported
from distlab.protocol.events import ProcessEvent, Stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

WIDTH = 8
DETAILED_STEPS = 200
"""The first steps each get an event with every parameter's digest, and then one step in this many."""
FLUSH_AFTER_S = 1.0
NAME_BYTES_PER_EVENT = 60_000
MAX_DETAILED_PARAMETERS = 12_000


class ReplicaDigest(ProcessEvent):
    """Digests of a DDP model's parameters after an optimizer step, packed as this module describes."""

    model: int
    step: int
    digests: dict[str, str]
    final: bool = False
    stack: Stack = []


_open: list[_Series] = []
_series_per_group: dict[str, int] = {}
_installed = False


def install() -> None:
    global _installed
    if not _installed:
        _installed = True
        when_imported("torch", _patch)


class _Series:
    """One model's steps, from a point at which DDP made all ranks agree."""

    def __init__(self, ddp: Any, step: int = 0) -> None:
        import weakref

        ignored = ddp.parameters_to_ignore
        named = {name: each for name, each in ddp.module.named_parameters() if name not in ignored}
        self.module = weakref.ref(ddp.module)
        self.names = list(named)
        self.model = _number_series(ddp.process_group)
        self.start = self.step = step
        self.digests = [_digest(parameter) for parameter in named.values()]
        self.pending: list[str] = []
        self.sent_at = 0.0
        self.stack: Stack = []
        self.stack_is_sent = True
        self._send_names()

    def parameters(self) -> list[Any]:
        """Looked up anew each time, since loading a checkpoint can replace them."""
        module = self.module()
        current = {} if module is None else dict(module.named_parameters())
        return [current.get(name) for name in self.names]

    def record_step(self, parameters: list[Any], stack: Stack) -> None:
        import zlib

        if stack != self.stack:
            if self.pending:
                self.flush(detailed=False)
            self.stack, self.stack_is_sent = stack, False
        self.step += 1
        self.digests = [_digest(parameter) for parameter in parameters]
        self.pending.append(f"{zlib.crc32(''.join(self.digests).encode()):0{WIDTH}x}")
        position = self.step - self.start
        detailed = position <= DETAILED_STEPS or position % DETAILED_STEPS == 0
        if detailed or time.monotonic() - self.sent_at > FLUSH_AFTER_S:
            self.flush(detailed=detailed)

    def flush(self, *, detailed: bool, final: bool = False) -> None:
        digests = {"*": "".join(self.pending)}
        if detailed:
            digests["#"] = "".join(self.digests[:MAX_DETAILED_PARAMETERS])
        self._send(digests, final=final, stack=[] if self.stack_is_sent else self.stack)
        self.pending, self.stack_is_sent, self.sent_at = [], True, time.monotonic()

    def close(self, *, final: bool) -> None:
        """`final` says that the rank is done with the model, so a step that it lacks was skipped."""
        _open.remove(self)
        self.flush(detailed=True, final=final)

    def _send_names(self) -> None:
        part: dict[str, str] = {}
        size = 0
        for name, digest in zip(self.names, self.digests, strict=True):
            if size > NAME_BYTES_PER_EVENT:
                self._send(part)
                part, size = {}, 0
            part[name] = digest
            size += len(name.encode()) + 2 * WIDTH
        self._send(part)

    def _send(self, digests: dict[str, str], final: bool = False, stack: Stack | None = None) -> None:
        emit(ReplicaDigest(model=self.model, step=self.step, digests=digests, final=final, stack=stack or []))


def _number_series(group: Any) -> int:
    """A number on which the ranks of a group agree, since they wrap their models in the same order."""
    import zlib

    members = str(sys.modules["torch.distributed"].get_process_group_ranks(group))
    # Ray runs several trainings at once, each with its own ranks 0 and 1.
    port = os.environ.get("MASTER_PORT") if "ray.train" in sys.modules else None
    _series_per_group[members] = ordinal = _series_per_group.get(members, 0) + 1
    return zlib.crc32(f"{members} {port} {ordinal}".encode())


def _digest(parameter: Any) -> str:
    import ctypes
    import zlib

    checksum = 0
    if parameter is not None:
        tensor = parameter.detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        tensor = (tensor.to_dense() if tensor.is_sparse else tensor).cpu().contiguous()
        # A subclass that wraps other tensors, such as a quantised weight, has no memory of its own.
        if address := tensor.data_ptr():
            checksum = zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(address))
    return f"{checksum:0{WIDTH}x}"


def _after_step(optimizer: Any, caller: FrameType) -> None:
    # ZeRO's inner optimizer steps one shard, and with overlap the update is still under way.
    if not _open or _is_nested(caller) or getattr(optimizer, "_overlap_with_ddp", False):
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for series in list(_open):
        parameters = series.parameters()
        if series.module() is None:
            series.close(final=True)
        elif not stepped.isdisjoint(map(id, parameters)):
            series.record_step(parameters, stack_of(caller))


def _is_nested(step: FrameType) -> bool:
    frame = step.f_back
    while frame is not None and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None


def _close_all() -> None:
    for series in list(_open):
        series.close(final=True)


def _begin_series(ddp: Any, *, after_join: bool) -> None:
    step = 0
    for series in [each for each in _open if each.module() is ddp.module]:
        series.close(final=not after_join)
        step = series.step
    _open.append(_Series(ddp, step))


def _watch_steps() -> None:
    """Waits for the first DDP model, so that a process without one pays nothing."""
    import atexit
    import multiprocessing.util

    after_step, close_all = guarded(_after_step), guarded(_close_all)
    # A compiled `optimizer.step` must not trace into the hook.
    hook = sys.modules["torch"].compiler.disable(lambda optimizer, *_: after_step(optimizer, sys._getframe(2)))
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook)
    atexit.register(close_all)
    # A rank that multiprocessing forked runs no atexit function.
    multiprocessing.util.Finalize(None, close_all, exitpriority=0)
    os.register_at_fork(after_in_child=_open.clear)


def _on_wrapping(_: None, ddp: Any, *args: Any, **kwargs: Any) -> None:
    if not _series_per_group:
        _watch_steps()
    _begin_series(ddp, after_join=False)


def _patch(torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    ddp, c10d = torch.nn.parallel.DistributedDataParallel, torch.distributed.distributed_c10d
    after_call(ddp, "__init__", _on_wrapping)
    # Under Join the ranks take different numbers of steps, and agree again from here.
    after_call(ddp, "_sync_final_model", lambda _, model, *args, **kwargs: _begin_series(model, after_join=True))
    before_call(c10d, "_update_default_pg", lambda group: _close_all() if group is None else None)
