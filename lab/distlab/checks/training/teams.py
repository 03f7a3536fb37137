"""Which ranks train one model together, as their wrappers and their own collectives show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from distlab.history.result import Finding
from distlab.history.runs import Run
from distlab.history.training.trainee import Model, Tensor, Trainee
from distlab.protocol.events import Collective, FileChanged


def ranks_of(trainees: Iterable[Trainee]) -> list[int]:
    return sorted({each.actor.rank or 0 for each in trainees})


def steps_of(trainees: Iterable[Trainee]) -> int:
    """The optimizer steps of the rank that took the most, in all of its attempts."""
    steps: dict[tuple[str, int | None], int] = defaultdict(int)
    for each in trainees:
        steps[each.actor.job, each.actor.rank] += len(each.steps)
    return max(steps.values(), default=0)


@dataclass
class Training:
    """The processes of one default group, or one that is in none."""

    run: Run
    trainees: list[Trainee]

    @property
    def job(self) -> str:
        return self.trainees[0].actor.job

    @property
    def is_ambiguous(self) -> bool:
        return len({each.rank for each in self.trainees}) < len(self.trainees)

    @cached_property
    def _averaging(self) -> dict[Trainee, set[int | None]]:
        """For each, the ranks that its gradients reach, in one step or several as under hybrid sharding."""
        groups = {ranks for each in self.trainees for what, ranks in each.shared if what in ("gradients", "weights")}
        groups |= {ranks for each in self.trainees for ranks in _ddp_groups(each)}
        teams: list[set[int | None]] = []
        for group in groups:
            touched = [team for team in teams if not team.isdisjoint(group)]
            teams = [team for team in teams if team not in touched] + [set(group).union(*touched)]
        return {each: team for each in self.trainees for team in teams if each.rank in team}

    def averages_gradients(self, trainee: Trainee) -> bool:
        return trainee in self._averaging

    def team_of(self, trainee: Trainee) -> set[int | None]:
        """The ranks that are data-parallel with it, or should be. It is one of them."""
        if trainee in self._averaging:
            return self._averaging[trainee]
        return self._forgetful.get(trainee, {trainee.rank})

    @cached_property
    def _forgetful(self) -> dict[Trainee, set[int | None]]:
        """Ranks that each train a whole copy of one model and share nothing, with no sign that this is meant."""
        if self._averaging or self.run.scenario.jobs[self.job].independent or self._uses_unseen_collectives():
            return {}
        alike: dict[str, list[Trainee]] = defaultdict(list)
        for each in self.trainees:
            if each.models and not each.shared and all(t.keeper == "none" for m in each.models for t in m.tensors):
                alike[each.models[0].signature].append(each)
        return {
            each: {other.rank for other in team}
            for team in alike.values()
            if not self._are_separate_experiments(team)
            for each in team
        }

    def _uses_unseen_collectives(self) -> bool:
        """Functional collectives pass by the probe, so it cannot tell what they carry."""
        processes = {each.process for each in self.trainees}
        calls = (call for call in self.run.history.of(Collective) if call.process in processes)
        return any("_functional_collectives" in frame[0] for call in calls for frame in call.stack)

    def _are_separate_experiments(self, team: list[Trainee]) -> bool:
        """As in a sweep, with a rate for each rank, or an ensemble, whose members are each kept."""
        if len({each.steps[0].learning_rate for each in team if each.steps}) > 1:
            return True
        if any((p.facts.told_world or 1) > 1 for each in team for p in each.passes_for("training")):
            return False
        history, paths = self.run.history, defaultdict(set)
        for change in history.of(FileChanged):
            if any("/torch/serialization.py" in frame[0] or "safetensors" in frame[0] for frame in change.stack):
                paths[change.path].add(history.actor(change))
        savers = {actor for actors in paths.values() if len(actors) == 1 for actor in actors}
        return all(each.actor in savers for each in team)

    def splits_model_with(self, one: Trainee, other: Trainee) -> bool:
        """Whether two hold parts of one model or of one sequence, and so rightly share their data."""
        in_ddp = _ddp_groups(one)
        # Within DDP's own group, what a layer gathers is other ranks' samples, as for a contrastive loss.
        return any(
            other.rank in ranks and (what == "handover" or (what == "activations" and ranks not in in_ddp))
            for what, ranks in one.shared
        )

    def are_data_parallel(self, one: Trainee, other: Trainee) -> bool:
        return other.rank in self.team_of(one) and not self.splits_model_with(one, other)

    def holders(self, trainee: Trainee, model: Model, tensor: Tensor) -> frozenset[int | None]:
        """The ranks that should have the same values. Empty if nothing says."""
        if tensor.keeper != "none":
            return frozenset(tensor.ranks or ())
        team = self.team_of(trainee)
        # A wrapper says which tensors it shards. Where the job does that by hand, it may be any.
        has_wrapper = any(each.keeper == "sharded" for other in trainee.models for each in other.tensors)
        splitting = ("activations", "handover") if has_wrapper else ("activations", "handover", "shards")
        partners = {rank for what, ranks in trainee.shared if what in splitting for rank in ranks}
        if len(team & partners) > 1 or (self.averages_gradients(trainee) and _is_a_scratch_copy(trainee, model)):
            return frozenset()
        return frozenset(team)


def _ddp_groups(trainee: Trainee) -> set[tuple[int, ...]]:
    return {each.ranks for model in trainee.models for each in model.tensors if each.keeper == "ddp" and each.ranks}


def _is_a_scratch_copy(trainee: Trainee, model: Model) -> bool:
    """Made again and again beside the real model, as in the inner loop of meta-learning."""
    spans = [(m.looks[0].step, m.looks[-1].step) for m in trainee.models if m.signature == model.signature and m.looks]
    is_replaced = any(first < end <= start for first, end in spans for start, _ in spans)
    return is_replaced and any(other.signature != model.signature for other in trainee.models)


def trainings_of(run: Run, trainees: list[Trainee]) -> list[Training]:
    by_group: dict[object, list[Trainee]] = defaultdict(list)
    for each in trainees:
        key = (each.actor.cohort, each.group)
        by_group[each if each.rank is None else key].append(each)
    return [Training(run, members) for members in by_group.values() if any(each.steps for each in members)]


NO_STEP = "no rank took a step of a torch.optim optimizer"


def ambiguity(training: Training) -> str:
    return (
        f"job {training.job} ran several trainings with the same ranks at once, so they could not be told apart; "
        "run one at a time"
    )


def first_of_each_job(findings: list[Finding]) -> list[Finding]:
    """And of each kind. Trouble spreads to other models and attempts, so only the first is a cause."""
    first: dict[tuple[str | None, str], Finding] = {}
    for finding in sorted(findings, key=lambda each: each.time or 0.0):
        first.setdefault((finding.job, finding.kind), finding)
    return list(first.values())
