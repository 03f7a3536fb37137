"""What the probe of `resume` writes: one JSON object per line of a process's bulk data. It holds no weight."""

from __future__ import annotations

from distlab.protocol.events import ProcessEvent, Stack
from distlab.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DATA_NAME = "resume"
WEIGHTS = ""
"""In a `State`, the key of the parameters themselves."""
State = dict[str, list["Any"]]
"""For the parameters, and for each key of the optimizer's state: a measure of each parameter's tensor, or None.

A measure is a digest. For a restart on other nodes it is the sum of squares, which adds up over shards.
"""


class ResumeClock(ProcessEvent):
    """Ties the clock of a process's records to the run's."""

    clock: float


class SoughtCheckpoint(ProcessEvent):
    """Before its first step, a process looked in vain for a file with the name of a checkpoint."""

    path: str
    stack: Stack = []


class StateTaken(ProcessEvent):
    """The first call of `state_dict` since a step, as a save begins with."""

    is_of_optimizer: bool


class Held(Message):
    """What a process held at one optimizer step. The main run has only the fields up to `is_adaptive`."""

    number: int
    """As the trigger `step` counts."""
    time: float
    optimizer: str
    """Names the optimizer, in the same way after a restart."""
    rates: list[float]
    outcome: str
    """A digest of a few of the weights that the step left."""
    is_adaptive: bool = False
    """The rate may follow a metric: a scheduler sets it so, or the job sets it by hand."""
    before: State = {}
    after: State = {}
    names: list[str] = []
    """Of the parameters, at an optimizer's first step."""
    shares_parameters: bool = False
    buffers: dict[str, str] = {}
    """As the step's first call of each model found them. So are the next two."""
    random_state: str = ""
    loss_scale: float | None = None
    followers: list[list[float]] = []
    """Before the step, for each other copy of the model: the sums of two of its tensors, and of the model's own two."""
