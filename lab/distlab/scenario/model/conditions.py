"""Conditions: what is true of the cluster for the whole run.

A file gives a bare name, or `{name: parameters}`. A `node` of None means the last node.
"""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainSerializer, PlainValidator, ValidationError

from distlab.scenario.model.invalid import first_problem
from distlab.scenario.model.parts import Part, Port, PortRange, Seconds, SignedSeconds
from distlab.scenario.model.problems import Problem, brief, unknown


class Condition(Part):
    name: ClassVar[str]
    list_field: ClassVar[str | None] = None
    """The parameter that a bare list stands for, as in `busy-ports: [8788]`."""


class SharedDisk(Condition):
    name = "shared-disk"


class Nfs(Condition):
    name = "nfs"
    attribute_seconds: Seconds = 3
    """How long a node believes a file's size, times and existence."""
    missing_seconds: Seconds = 30
    """How long it believes what a folder holds, and so that a name is missing."""
    locks: Literal["shared", "local", "none"] = "shared"


class SlowDisk(Condition):
    name = "slow-disk"
    rank: int = Field(0, ge=0)
    seconds: Seconds = 1
    job: str | None = None
    until_others_wait: bool = False
    """A delay ends early once all other ranks wait in collectives and nothing moves."""


class PortThief(Condition):
    name = "port-thief"


class BusyPorts(Condition):
    name = "busy-ports"
    list_field = "ports"
    ports: list[Port] = Field(default_factory=lambda: [29500])
    node: str | None = None
    """None means every node."""


class Firewall(Condition):
    name = "firewall"
    list_field = "ports"
    ports: list[PortRange] = Field(default_factory=lambda: list[int | str]([29500]))


class Nat(Condition):
    name = "nat"
    list_field = "nodes"
    nodes: list[str] | None = None


class LoopbackHostname(Condition):
    name = "loopback-hostname"


class NoDns(Condition):
    name = "no-dns"


class SecondNic(Condition):
    name = "second-nic"
    named: bool = False
    """The node's own name resolves to that interface too."""


class Ipv6Only(Condition):
    name = "ipv6-only"


class DualStack(Condition):
    name = "dual-stack"
    node: str | None = None
    """None means every node."""


class ShuffledRanks(Condition):
    name = "shuffled-ranks"


class LateNode(Condition):
    name = "late-node"
    node: str | None = None
    seconds: Seconds = 5


class ClockSkew(Condition):
    name = "clock-skew"
    node: str | None = None
    seconds: SignedSeconds = 10


CONDITIONS: dict[str, type[Condition]] = {kind.name: kind for kind in Condition.__subclasses__()}


def parse_condition(value: Any) -> Condition:
    if isinstance(value, Condition):
        return value
    if not (isinstance(value, str) or (isinstance(value, dict) and len(value) == 1)):
        raise Problem(f"expected one condition, as `name` or `name: parameters`, not {brief(value)}")
    name, parameters = next(iter(value.items())) if isinstance(value, dict) else (value, None)
    if name not in CONDITIONS:
        raise Problem(unknown("condition", name, CONDITIONS))
    kind = CONDITIONS[name]
    if parameters is True:
        parameters = None
    if kind.list_field and parameters is not None and not isinstance(parameters, dict):
        parameters = {kind.list_field: parameters if isinstance(parameters, list) else [parameters]}
    if not isinstance(parameters, dict | None) or (parameters and not kind.model_fields):
        takes = f"a map with the keys {', '.join(kind.model_fields)}" if kind.model_fields else "no parameters"
        raise Problem(f"{name} takes {takes}, not {brief(parameters)}")
    try:
        return kind.model_validate(parameters or {})
    except ValidationError as error:
        problem = first_problem(error, parameters)
        raise Problem(problem.message, name, *problem.keys) from None


def dump_condition(condition: Condition) -> Any:
    parameters = condition.model_dump(mode="json", exclude_none=True)
    return {condition.name: parameters} if parameters else condition.name


AnyCondition = Annotated[Condition, PlainValidator(parse_condition), PlainSerializer(dump_condition)]
