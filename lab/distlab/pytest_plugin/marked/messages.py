"""What pytest's process and a rank tell each other. They may run different Pythons, so values are plain."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

GO = b"g"
"""The lab's word that rank 0 listens, and later that the test has passed on every rank."""
LEAVE = b"l"


@dataclass(frozen=True)
class Module:
    """Where pytest found a module, which may be somewhere that `import` would not look."""

    file: str | None
    folders: list[str] | None
    is_rewritten: bool
    compiled: tuple[str, bytes] | None = None
    """Its code with the assertions rewritten, after the versions of Python and pytest that can run it."""


@dataclass(frozen=True)
class Fixture:
    """One that each rank runs again."""

    name: str
    xunit: str | None
    """For `setup_method` and its like, the last word."""
    module: str
    file: str
    attribute: str
    is_method: bool
    takes_request: bool
    teardown_on: Literal["all", "first", "none"]
    """The ranks that run its teardown."""


@dataclass(frozen=True)
class PackedCall:
    nodeid: str
    module: str
    classes: list[str]
    function: str
    fixtures: list[Fixture]
    values: bytes
    """A series of pickles, which can be loaded only once the modules can.

    For each fixture: its arguments with its parameter, and then a list of its value, if that can travel. At the end,
    the test's arguments with the attributes of `self`.
    """
    modules: dict[str, Module]
    import_path: list[str]
    cwd: str
    folders_to_make: list[str]
    variables: dict[str, str]
    """What conftests and fixtures have added to the environment."""
    warning_filters: list[tuple[str, str, str, str, int]]
    """As `warnings.filterwarnings` takes them, weakest first, with each category as "module:name"."""
    pytest_arguments: list[str]
    """The options that decide how a failure is shown."""
    explainers: list[str]
    """The modules that have a `pytest_assertrepr_compare` hook."""


@dataclass(frozen=True)
class Group:
    """How a rank joins the process group."""

    backend: str
    has_gpus: bool


@dataclass(frozen=True)
class RankOutcome:
    kind: Literal["passed", "failed", "skipped", "xfailed"]
    message: str = ""
    types: list[list[str]] = field(default_factory=list)
    """The module and the name of the exception's class, and of each of its bases."""
    report: dict[str, Any] | None = None
    """A serialised pytest report that holds the traceback."""
    place: tuple[str, int] | None = None
    """The file and the line of a skip."""
    failed_fixtures: dict[str, str] = field(default_factory=dict)
    """Those that could not run in the rank, with their errors."""
    is_late: bool = False
    """Set by the lab if another rank had left by then, which may be all that went wrong."""
