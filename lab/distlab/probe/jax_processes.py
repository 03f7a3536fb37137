"""Reports how a process meets its peers through `jax.distributed`, which makes it a rank."""

from __future__ import annotations

from distlab.probe import channel
from distlab.probe.patching import after_call, before_call, when_imported
from distlab.protocol.events import Joined, Joining
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    when_imported("jax._src.distributed", _patch)


def _patch(distributed: Any) -> None:
    state = distributed.global_state

    def before_connecting(*_: object, **__: object) -> None:
        stack = trim_stack(channel.current_stack())
        channel.emit(Joining(rank=state.process_id, world=state.num_processes, stack=stack))

    def after_connecting(*_: object, **__: object) -> None:
        channel.emit(Joined(rank=state.process_id, world=state.num_processes, backend="jax"))

    # By the time that JAX makes its client, it has filled in the arguments that the job left out.
    native = getattr(distributed, "_jax", None) or distributed.xla_extension
    before_call(native, "get_distributed_runtime_client", before_connecting)
    after_call(distributed.State, "initialize", after_connecting)
