"""A job's process groups, each with its members and their calls. Names alone do not tell them apart."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from distlab.history.collectives import CallLog, call_logs
from distlab.history.history import History
from distlab.protocol.events import GroupEntered, GroupFormed, GroupLeft


@dataclass
class Member:
    entered: GroupEntered
    left: GroupLeft | None
    """None if it may have made calls that it never reported."""


@dataclass
class Group:
    name: str
    launch: int
    attempt: int
    ranks: set[int] = field(default_factory=set)
    """All that belong to it, whether or not they came."""
    members: dict[int, Member] = field(default_factory=dict)
    """By their ranks in the job. A run that did not record them has none, nor has a group that torch did not list."""
    logs: list[tuple[int, CallLog]] = field(default_factory=list)
    is_ambiguous: bool = False
    """Two groups that look the same lived at once, so their members cannot be paired."""

    @property
    def is_nccl(self) -> bool:
        return any("nccl" in member.entered.backend for member in self.members.values())

    def logs_by_backend(self) -> list[dict[int, CallLog]]:
        """A group with a backend for each device counts the calls of each by themselves."""
        by_backend: dict[bool, dict[int, CallLog]] = defaultdict(dict)
        for rank, log in self.logs:
            by_backend[log.is_nccl][rank] = log
        return list(by_backend.values())


def groups_of(history: History, job: str) -> list[Group]:
    by_membership = _entered_groups(history, job)
    unlisted: dict[tuple[int, int, str, int], Group] = {}
    earlier: dict[tuple[object, ...], int] = defaultdict(int)
    for log in call_logs(history):
        actor = history.roster.actor(log.process)
        if actor.job != job or actor.rank is None:
            continue
        if (group := by_membership.get((log.process, abs(log.membership)))) is None:
            key = (actor.launch, actor.attempt, log.group)
            group = unlisted.setdefault((*key, earlier[key, actor.rank]), Group(log.group, actor.launch, actor.attempt))
            earlier[key, actor.rank] += 1
            group.ranks.add(actor.rank)
        group.logs.append((actor.rank, log))
    for formed in history.of(GroupFormed):
        actor = history.actor(formed)
        if actor.job == job and (group := unlisted.get((actor.launch, actor.attempt, formed.group, 0))):
            group.ranks.update(formed.ranks)
    return [*{id(group): group for group in by_membership.values()}.values(), *unlisted.values()]


def _entered_groups(history: History, job: str) -> dict[tuple[str, int], Group]:
    """The nth group of some name, ranks and store that one rank enters is the nth that the others do."""
    left = {(each.process, each.membership): each for each in history.of(GroupLeft)}
    alike: dict[tuple[object, ...], list[Group]] = defaultdict(list)
    earlier: dict[tuple[object, ...], list[Member]] = defaultdict(list)
    by_membership = {}
    for entered in history.of(GroupEntered):
        actor = history.actor(entered)
        if actor.job != job or actor.rank is None:
            continue
        key = (actor.launch, actor.attempt, entered.group, entered.store, *entered.ranks)
        groups, before = alike[key], earlier[key, entered.place]
        if len(groups) == len(before):
            groups.append(Group(entered.group, actor.launch, actor.attempt, set(entered.ranks)))
        group = by_membership[entered.process, entered.membership] = groups[len(before)]
        if actor.rank in group.members or (before and _stayed_until(history, before[-1], entered) > entered.time):
            group.is_ambiguous = groups[len(before) - 1].is_ambiguous = True
        before.append(Member(entered, left.get((entered.process, entered.membership))))
        group.members[actor.rank] = before[-1]
    for group in by_membership.values():
        if len(group.members) == len(group.ranks):
            # A rank of the job may join a later group under another number.
            group.ranks = set(group.members)
    return by_membership


def _stayed_until(history: History, member: Member, successor: GroupEntered) -> float:
    if member.entered.process == successor.process:
        return -math.inf
    return member.left.time if member.left else history.roster.processes[member.entered.process].ended
