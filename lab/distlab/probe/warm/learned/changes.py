"""Finds what an import did to the modules and classes that were there before it."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

ABSENT: Any = object()
Namespace = dict[str, Any]


class Change(NamedTuple):
    holder: Any
    name: str
    old: Any
    new: Any

    @property
    def author(self) -> str:
        """The module that is the new value, or whose code is."""
        home = namespace_of(self.new) or getattr(self.new, "__globals__", {})
        return str(home.get("__name__") or getattr(self.new, "__module__", ""))

    def undo(self) -> None:
        self._set(self.old)

    def redo(self) -> None:
        """If a probe or the job has patched the same function since, the library's patch is laid over theirs."""
        current = self._namespace().get(self.name, ABSENT)
        if current is not self.old and self.old is not ABSENT and isinstance(self.new, types.FunctionType):
            for cell in self.new.__closure__ or ():
                if cell == types.CellType(self.old):
                    cell.cell_contents = current
            for names in (self.new.__globals__, vars(self.new)):
                names.update({name: current for name, value in names.items() if value is self.old})
        self._set(self.new)

    def _namespace(self) -> Mapping[str, Any]:
        return namespace_of(self.holder) or vars(self.holder)

    def _set(self, value: object) -> None:
        kind: Any = type if isinstance(self.holder, type) else types.ModuleType
        if value is not ABSENT:
            kind.__setattr__(self.holder, self.name, value)
        elif self.name in self._namespace():
            kind.__delattr__(self.holder, self.name)


def namespace_of(module: object) -> Namespace:
    """Without waking a lazy module. Libraries put other things in `sys.modules` too, and those have none."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def is_code(value: object) -> bool:
    return issubclass(type(value), types.FunctionType | types.BuiltinFunctionType | type)


class Snapshot:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Mapping[str, Any], Namespace]] = {}
        self.add(sys.modules)
        for kind in [each for _, _, copy in self._copies.values() for each in copy.values()]:
            if issubclass(type(kind), type):
                self._copies[id(kind)] = kind, vars(kind), dict(vars(kind))

    def add(self, modules: Mapping[str, object]) -> None:
        for module in list(modules.values()):
            self._copies[id(module)] = module, namespace_of(module), dict(namespace_of(module))

    def changes(self) -> Iterator[Change]:
        """Since the last call. The caller may undo each as it comes."""
        for holder, live, copy in self._copies.values():
            if not _is_equal(live, copy):
                for name, value in list(live.items()):
                    if (old := copy.get(name, ABSENT)) is not value:
                        yield Change(holder, name, old, value)
                copy.clear()
                copy.update(live)


def _is_equal(live: Mapping[str, Any], copy: Namespace) -> bool:
    try:
        return live == copy
    except Exception:
        return False
