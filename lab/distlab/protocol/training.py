"""What the training probe writes: one JSON object per line of a process's bulk data, in the order of events.

It holds digests, and never a sample or a weight. A `site` is the number of an earlier `Site` record. Ranks are those
of torch's default group. Stored runs must stay readable: a field may be added with a default, and none may be removed.
"""

from __future__ import annotations

from distlab.protocol.events import Stack
from distlab.protocol.message import Message, kinds_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from distlab.protocol.codes import Cargo, Drawing, WeightsMoment

DATA_NAME = PROBE_NAME = "training"
STEP_TRIGGER_PROBE = "step-trigger"
SAMPLE_WIDTH = 16
"""The hex digits of a sample's digest. Several digests are joined into one text."""
WIDTH = 8
"""The same for a label's, and for a weight tensor's."""


class Record(Message):
    pass


class Site(Record):
    number: int
    stack: Stack


class Began(Record):
    """What follows took place in another default group, or with no `rank`, in none."""

    rank: int | None = None
    group: str = ""
    """The same on all its ranks. It tells apart the groups that a job has at once or in turn."""
    time: float = 0.0
    """On the node's clock, as a step's is. The record is sent at once, which roughly ties that clock to the run's."""


class Left(Record):
    """The process left its group, or came to its end."""


class Step(Record):
    """An optimizer took a step. One that another optimizer calls is not counted."""

    number: int
    time: float
    site: int
    optimizer: int
    learning_rate: float | None = None
    gradient_norm: float | None = None
    """Of this rank's gradients. None at steps where working it out would have slowed the job."""


class Backward(Record):
    site: int
    loss: float | None = None
    output: str = ""
    """In the first steps: a digest of what the model had returned."""
    random_state: str = ""
    """In the first steps, if the model drew random numbers: a digest of the generator's state."""


class Call(Record):
    """A model that can be trained was called with data."""

    site: int
    rows: str
    """A digest of each of the first rows."""
    count: int
    elements: int
    """Those of its largest input."""
    has_gradients: bool
    is_training_mode: bool


class Shared(Record):
    """The first time that the process sent something of a kind through a group. DDP's own traffic is not seen."""

    what: Cargo
    ranks: list[int]


# Data.


class PassBegan(Record):
    """A loader handed over the first batch of a pass."""

    number: int
    loader_site: int | None = None
    sampler_site: int | None = None
    split_site: int | None = None
    """Where its dataset was made, if that is a `Subset`."""
    sampler: str = ""
    """Its class."""
    drawing: Drawing = "unknown"
    shuffles: bool = False
    repeats: bool = False
    """The sampler was told to hand each sample out several times."""
    told_rank: int | None = None
    told_world: int | None = None
    is_iterable: bool = False
    size: int | None = None
    fingerprint: str = ""
    """A digest of the dataset's attributes. For a `Subset`, of the dataset behind it."""
    is_as_before: bool = False
    """The process has read that very dataset before, and its attributes are as they were."""
    looks_samples_up: bool = False
    """The dataset holds one record for each index, and uses the index that it is given."""
    is_held_out: bool = False
    """It is a `Subset`, and has nothing in common with the others of its dataset that the process has read."""


class Batch(Record):
    of_pass: int
    samples: str
    labels: str
    """A digest of each sample's smallest part, which augmentation tends to leave alone."""
    indices: list[int] = []
    """For a `Subset`, in the dataset behind it."""
    elements: int = 0
    """Those of the samples' largest parts."""
    worker: int | None = None


class PassEnded(Record):
    """The loader had no more."""

    number: int


# Weights.


class Model(Record):
    """Tensors that are followed together: those of one module that an optimizer had when they were first seen."""

    number: int
    signature: str
    """A digest of their names and shapes."""
    tensors: list[list[Any]]
    """Each is `[name, TensorRole, Keeper, ranks]`. The ranks are those with a copy, if its keeper says."""
    is_loose: bool = False
    """They are an optimizer's, and in no module."""


class Weights(Record):
    model: int
    moment: WeightsMoment
    site: int | None = None
    digests: str = ""
    """Of each tensor, or of a spread of its elements if it is large. Empty if they are those of the record before."""
    whole: str = ""
    """Now and then, if some are large: of all the elements of each."""
    non_finite: list[int] = []
    """The places of the tensors that hold NaN, or an infinity that they did not have at first."""


KINDS = kinds_in(list(globals().values()), Record)
