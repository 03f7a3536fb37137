"""A list that keeps its rows as bytes. A long run has millions, and an object for each takes ten times the room."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from struct import Struct
from typing import Any, ClassVar, TypeVar, overload

from distlab.protocol.events import Stack

Row = TypeVar("Row")


class Packed(Sequence[Row]):
    """It reads as a list does, and a slice of it is one. Each reading makes the row anew, so changes to it are lost."""

    LAYOUT: ClassVar[Struct]

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._bytes = bytearray()
        self._stacks: list[Stack] = []
        self._stack_numbers: dict[int, int] = {}
        self.extend(rows)

    @abstractmethod
    def _pack(self, row: Row) -> tuple[Any, ...]:
        """The fields of `LAYOUT` for the row that is being appended."""

    @abstractmethod
    def _unpack(self, index: int, *fields: Any) -> Row: ...

    def _number_of(self, stack: Stack) -> int:
        """Its place in `_stacks`. The rows of one site share one list."""
        number = self._stack_numbers.setdefault(id(stack), len(self._stacks))
        if number == len(self._stacks):
            self._stacks.append(stack)
        return number

    def append(self, row: Row) -> None:
        self._bytes += self.LAYOUT.pack(*self._pack(row))

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.append(row)

    def __len__(self) -> int:
        return len(self._bytes) // self.LAYOUT.size

    def _row(self, index: int) -> Row:
        return self._unpack(index, *self.LAYOUT.unpack_from(self._bytes, index * self.LAYOUT.size))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        chosen = range(len(self))[index]
        return self._row(chosen) if isinstance(chosen, int) else list(map(self._row, chosen))

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, range(len(self)))

    def __add__(self, other: Iterable[Row]) -> list[Row]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Row]) -> list[Row]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
