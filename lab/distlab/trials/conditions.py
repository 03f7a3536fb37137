"""The conditions under which a correct job still works, and so are tried by default."""

from __future__ import annotations

from distlab.scenario.model import conditions as kinds
from distlab.scenario.model.conditions import Condition
from distlab.trials.leads import Leads

_LONGEST_DISK_DELAY_S, _ALL_DISK_DELAYS_S = 2.0, 8.0
# Enough to change a name that has seconds in it, and within what hivemind allows.
_MILD_SKEW_S = 2
_LATENESS_S = 3


def between_nodes(can_skew_clocks: bool, left_out: dict[str, str]) -> list[Condition]:
    """Those that could matter to any job on several nodes."""
    general: list[Condition] = [kinds.ShuffledRanks(), kinds.LateNode(seconds=_LATENESS_S)]
    if can_skew_clocks:
        general.append(kinds.ClockSkew(seconds=_MILD_SKEW_S))
    else:
        left_out["clock-skew"] = "libfaketime is not installed"
    return general


def slow_disk(leads: Leads, rank: int, job: str | None = None) -> kinds.SlowDisk:
    """Each write is delayed, so the more of them a job makes, the shorter the delay."""
    seconds = min(_LONGEST_DISK_DELAY_S, max(0.01, round(_ALL_DISK_DELAYS_S / max(leads.writes, 1), 2)))
    return kinds.SlowDisk(rank=rank, seconds=seconds, job=job)


def suggested_by_deeds(leads: Leads, left_out: dict[str, str]) -> list[tuple[Condition, ...]]:
    suggested: list[tuple[Condition, ...]] = []
    if leads.probes_ports:
        suggested.append((kinds.PortThief(),))
    else:
        left_out["port-thief"] = "no rank was seen to find a port free and let it go"
    if not leads.writes:
        left_out["shared-disk, slow-disk"] = "no rank was seen to write in the project or a shared folder"
        return suggested
    suggested.append((kinds.SharedDisk(),))
    for rank in (0, 1) if leads.has_other_writers else (0,):
        # A late write matters only to ranks that see the same disk.
        suggested.append((kinds.SharedDisk(), slow_disk(leads, rank)))
    return suggested
