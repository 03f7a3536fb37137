"""The base of every request, report and event: named, typed fields that travel as plain values.

It is a dataclass to a type checker. It is not one in fact, because every Python process of a job loads these
classes, and `dataclasses` would add some 40 ms to each start.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, ClassVar, TypeVar

    from typing_extensions import Self, dataclass_transform

    SomeMessage = TypeVar("SomeMessage", bound="Message")
else:

    def dataclass_transform(**_):
        return lambda kind: kind


_REQUIRED = object()


class BadMessage(TypeError):
    """Its kind or one of its fields is unknown, or a field is missing."""


class _MessageType(type):
    """Turns annotations into slots, since a history holds hundreds of thousands of events."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> _MessageType:
        # From Python 3.14, a class body has a function that returns its annotations.
        annotate = namespace.get("__annotate_func__")
        annotated = annotate(1) if annotate else namespace.get("__annotations__", {})
        inherited = {field: default for base in bases for field, default in getattr(base, "FIELDS", {}).items()}
        own = {field: namespace.pop(field, _REQUIRED) for field in annotated if not field.isupper()}
        namespace["__slots__"] = tuple(field for field in own if field not in inherited)
        namespace["FIELDS"] = inherited | own
        namespace["TAG"] = "".join(f"-{each}" if each.isupper() else each for each in name).lstrip("_-").lower()
        return super().__new__(cls, name, bases, namespace)


@dataclass_transform(kw_only_default=True)
class Message(metaclass=_MessageType):
    """Subclasses declare fields as a dataclass does. A list or a dict as a default is copied for each message.

    Values are what JSON has, but for a field `payload` of bytes, which travels beside the rest.
    """

    TAG: ClassVar[str]
    """Its name on the wire and in `history.jsonl`: `FileChanged` is "file-changed"."""
    FIELDS: ClassVar[dict[str, Any]]

    if not TYPE_CHECKING:

        def __init__(self, /, **given):
            for field, default in self.FIELDS.items():
                if field in given:
                    setattr(self, field, given.pop(field))
                elif default is _REQUIRED:
                    raise BadMessage(f"{self.TAG} lacks its field {field!r}")
                else:
                    setattr(self, field, default.copy() if isinstance(default, (list, dict)) else default)
            if given:
                raise BadMessage(f"{self.TAG} has no field {next(iter(given))!r}")

    def fields(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in self.FIELDS}

    def copy(self) -> Self:
        return type(self)(**self.fields())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and isinstance(other, Message) and other.fields() == self.fields()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{field}={value!r}' for field, value in self.fields().items())})"


def kinds_in(names: Iterable[object], base: type[SomeMessage]) -> dict[str, type[SomeMessage]]:
    """The subclasses of `base` among some values, such as a module's, by their tags."""
    return {kind.TAG: kind for kind in names if isinstance(kind, type) and issubclass(kind, base)}


def build(kinds: Mapping[str, type[SomeMessage]], tag: str, fields: Mapping[str, Any]) -> SomeMessage:
    if tag not in kinds:
        raise BadMessage(f"no one declared the kind {tag!r}")
    return kinds[tag](**fields)
