"""What the experiments of `gradients` write: one JSON object per optimizer step, in a process's bulk data.

A sketch is a fixed random projection of a tensor, so sums and distances of sketches are those of the tensors.
"""

from __future__ import annotations

from distlab.protocol.events import Stack
from distlab.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DATA_NAME = "gradients"
UNSTORED = "unstored:"
"""Bulk data whose name begins so stays in the lab's memory, and never reaches the run folder."""
DRAWS_NAME = f"{UNSTORED}draws"
SKETCH_WIDTH = 31
MOST_BYTES_OF_DRAWS = 24 << 20
"""For each rank."""


class StepSketch(Message):
    """The gradients that an optimizer was given."""

    rank: int
    world: int
    pieces: list[list[Any]]
    """Each is `[name, elements of the whole tensor, first element, elements, weights' sketch, gradient's sketch]`."""
    learning_rate: float | None = None
    losses: list[float | None] = []
    """Of each backward pass since the step before."""
    stack: Stack = []
    """Of the last of them."""
    divisor: float = 1.0
    """What the job divided that loss by, as the last thing that it did to it."""
    norm: float = 0.0
    kept: float = 1.0
    """In one process: the norm of the gradients, and that over their norm as the backward pass left them."""
    clips: list[list[float]] = []
    """The norm that each call of `clip_grad_norm_` found, and its limit."""
    clip_stack: Stack = []
    precision: str = "float32"
    """The coarsest type that the job has computed in."""
    has_comm_hook: bool = False

    draws: str = ""
    """At a rank's last step: a digest of the samples that it handed over."""
    has_lost_draws: bool = False

    is_served: bool = False
    """The one process was given the samples that this step's trial names."""
    has_sources: bool | None = None
    """It drew from a loader or a line whose draws the ranks had handed over."""
    joining_error: str | None = None
    """The type of the exception that kept it from making one batch of them."""
    own_size: int = 0
    """Of the first batch that it drew by itself."""
    own_share: float = 1.0
    """The size of the first batch that it drew by itself, over that of the batch that it was given."""
