"""Reports which bytes Python writes into a mapped file. No system call shows them, and ranks may share a page."""

from __future__ import annotations

import os
import sys
import time

from distlab.probe import channel, reads
from distlab.probe.patching import guarded, when_imported
from distlab.protocol.node_paths import is_on_disk
from distlab.protocol.probe_channel import WroteToMapping
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A scattered write of more elements is left to the agent, which compares the file's contents.
_SCATTERED_ELEMENTS, _LONGEST_AXIS = 100_000, 10_000_000
_SHAPES_KEPT = 4

_indices: dict[tuple[int, ...], Any] = {}


def install() -> None:
    when_imported("mmap", _patch_mmap)
    when_imported("numpy", _patch_numpy)


def _report(mapping: Any, ranges: list[list[int]], has_read: bool = False) -> None:
    path, offset = mapping._distlab_place
    if ranges := [[offset + start, offset + end] for start, end in ranges if start < end]:
        stack = trim_stack(channel.current_stack())
        channel.send(WroteToMapping(time=time.monotonic(), path=path, ranges=ranges, has_read=has_read, stack=stack))


def _patch_mmap(module: Any) -> None:
    native = module.mmap

    @guarded
    def learn_place(mapping: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("fileno", "length", "flags", "prot", "access", "offset"), args, strict=False)) | kwargs
        if given["fileno"] < 0 or not is_on_disk(path := os.readlink(f"/proc/self/fd/{given['fileno']}")):
            return
        reads.report_look(path, "hold", sys._getframe())
        if given.get("access") != module.ACCESS_COPY and given.get("flags", module.MAP_SHARED) & module.MAP_SHARED:
            mapping._distlab_place = (path, given.get("offset", 0))

    @guarded
    def report_item(mapping: Any, key: Any) -> None:
        places = range(len(mapping))[key]
        if isinstance(places, int):
            _report(mapping, [[places, places + 1]])
        elif places.step == 1:
            _report(mapping, [[places.start, places.stop]])

    report = guarded(_report)

    class mmap(native):  # type: ignore[misc,valid-type]
        __doc__, __module__, __qualname__ = native.__doc__, "mmap", "mmap"
        _distlab_place = None

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            mapping = native.__new__(cls, *args, **kwargs)
            learn_place(mapping, args, kwargs)
            return mapping

        def __setitem__(self, key: Any, value: Any) -> None:
            native.__setitem__(self, key, value)
            if self._distlab_place:
                report_item(self, key)

        def write(self, data: Any, /) -> Any:
            size = native.write(self, data)
            if self._distlab_place:
                report(self, [[self.tell() - size, self.tell()]])
            return size

    module.mmap = mmap


def _patch_numpy(numpy: Any) -> None:
    @guarded
    def report(array: Any, key: Any, value: Any) -> None:
        base = _address(numpy.frombuffer(array._mmap, "u1"))
        if 0 <= _address(array) - base < len(array._mmap):
            # `array[part] += x` ends by assigning the part to itself.
            has_read = isinstance(value, numpy.memmap) and value._mmap is array._mmap
            _report(array._mmap, _bytes_of(numpy, array.view(numpy.ndarray), key, base), has_read)

    def __setitem__(array: Any, key: Any, value: Any) -> None:
        numpy.ndarray.__setitem__(array, key, value)
        if getattr(getattr(array, "_mmap", None), "_distlab_place", None):
            report(array, key, value)

    numpy.memmap.__setitem__ = __setitem__


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _bytes_of(numpy: Any, array: Any, key: Any, base: int) -> list[list[int]]:
    """The ranges that `array[key]` covers, counted from the address `base`."""
    parts = key if isinstance(key, tuple) else (key,)
    is_field = isinstance(key, str) or (isinstance(key, list) and bool(key) and isinstance(key[0], str))
    # With an ellipsis, even one element is a view and has an address.
    chosen = array[key if is_field or any(part is ... for part in parts) else (*parts, ...)]
    if numpy.may_share_memory(chosen, array):
        if chosen.flags.c_contiguous or chosen.flags.f_contiguous:
            return [[_address(chosen) - base, _address(chosen) - base + chosen.nbytes]]
        array, key = chosen, ...
    if not 0 < chosen.size <= _SCATTERED_ELEMENTS or max(array.shape, default=0) > _LONGEST_AXIS:
        return []
    if array.shape not in _indices:
        if len(_indices) >= _SHAPES_KEPT:
            _indices.clear()
        _indices[array.shape] = numpy.indices(array.shape, sparse=True)
    axes = zip(_indices[array.shape], array.strides, strict=True)
    offsets = sum(numpy.broadcast_to(indices, array.shape)[key] * stride for indices, stride in axes)
    starts = numpy.unique(offsets) + (_address(array) - base)
    breaks = numpy.flatnonzero(numpy.diff(starts) != array.itemsize)
    firsts, lasts = starts[numpy.r_[0, breaks + 1]], starts[numpy.r_[breaks, -1]]
    return list(numpy.stack([firsts, lasts + array.itemsize], axis=1).tolist())
