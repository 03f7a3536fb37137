"""distlab runs a distributed training job on a simulated cluster, and verifies what it did."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import SupportsFloat, SupportsInt

__all__ = ["record"]


def record(
    name: str, value: SupportsFloat, weight: SupportsFloat | None = None, step: SupportsInt | None = None
) -> None:
    """Tells the lab one of this rank's raw values, for a `recorded` source. Does nothing outside the lab."""
    from distlab.probe import channel

    if channel.in_lab():
        channel.send(
            "recorded",
            name=str(name),
            value=_plain(value),
            weight=None if weight is None else _plain(weight),
            step=None if step is None else int(step),
            stack=channel.stack_of()[-4:-1],
        )


def _plain(number: SupportsFloat) -> float:
    # float() warns about a tensor that requires a gradient; item() does not.
    return float(number.item() if hasattr(number, "item") else number)
