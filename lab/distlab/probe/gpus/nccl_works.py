"""The works of simulated NCCL calls. As on NCCL's stream, a group's collectives complete in their order."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_under_way: dict[Any, deque[Then]] = {}


# A build of torch may lack `torch.distributed`.
class Then(getattr(dist, "Work", object)):  # type: ignore[misc]
    """Gloo's works, and what remains to be done once they are complete."""

    def __init__(self, works: list[Any], results: list[Any] | None, finish: Callable[[], object] = tuple) -> None:
        """Without `results`, they are those of its only work."""
        super().__init__()
        self._works, self._results, self._finish = works, results, functools.cache(finish)
        self.queue: deque[Then] = deque()

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        while self in self.queue and (first := self.queue[0]) is not self:
            first.wait(*args, **kwargs)
        self._leave_queue()
        for work in self._works:
            work.wait(*args, **kwargs)
        self._finish()
        return True

    def _leave_queue(self) -> None:
        with contextlib.suppress(ValueError):
            self.queue.remove(self)

    def is_completed(self) -> bool:
        if is_complete := all(work.is_completed() for work in self._works):
            self._leave_queue()
            self.wait()
        return is_complete

    def result(self) -> Any:
        return self._works[0].result() if self._results is None else self._results

    def get_future(self) -> Any:
        """A work is complete only after its future's callbacks, so nothing that they call may wait for it."""
        self._leave_queue()
        if self._results is None:
            return self._works[0].get_future()

        def finish(futures: Any) -> Any:
            for each in futures.value():
                each.value()
            self._finish()
            return self._results

        return torch.futures.collect_all([work.get_future() for work in self._works]).then(finish)


def in_order(group: Any, work: Any) -> Any:
    """To wait for the work that this returns is to wait for the group's earlier ones too."""
    if work is None:
        return None
    ordered = work if isinstance(work, Then) else Then([work], None)
    ordered.queue = queue = _under_way.setdefault(group.group_name, deque())
    # Those that nobody waits for must not pile up.
    while queue and queue[0].is_completed():
        pass
    queue.append(ordered)
    return ordered


def wait_for_all() -> None:
    for queue in list(_under_way.values()):
        if queue:
            queue[-1].wait()


def forget(group: Any) -> None:
    """A new group may bear the name of one that was destroyed."""
    _under_way.pop(group.group_name, None)
