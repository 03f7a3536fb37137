"""Which ranks train one model together, as their wrappers and their own collectives show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeVar

from distlab.checks import naming_ranks
from distlab.checks.training import scratch
from distlab.history.collectives import call_logs
from distlab.history.result import Finding
from distlab.history.runs import Run
from distlab.history.training.rounds import rounds_of
from distlab.history.training.trainee import Model, Tensor, Trainee
from distlab.protocol.events import FileChanged

Member = TypeVar("Member")
# A schedule may begin at zero, and later follow each rank's own loss.
_WARM_UP_STEPS = 3


def ranks_of(trainees: Iterable[Trainee]) -> list[int]:
    return naming_ranks.ranks_of(each.actor for each in trainees)


def joined(groups: Iterable[Iterable[Member]]) -> list[set[Member]]:
    """Groups that have a member in common become one."""
    wholes: list[set[Member]] = []
    for group in map(set, groups):
        touched = [each for each in wholes if not each.isdisjoint(group)]
        wholes = [each for each in wholes if each not in touched] + [group.union(*touched)]
    return wholes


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
        groups |= {ranks for each in self.trainees for ranks in self._ddp_groups[each]}
        teams: list[set[int | None]] = joined(groups)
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
            models = [model for model in each.models if model not in self._scratch_copies]
            if models and not each.shared and all(t.keeper == "none" for m in models for t in m.tensors):
                alike[models[0].signature].append(each)
        return {
            each: {other.rank for other in team}
            for team in alike.values()
            if not self._are_separate_experiments(team)
            for each in team
        }

    def _uses_unseen_collectives(self) -> bool:
        """Functional collectives pass by the probe, so it cannot tell what they carry."""
        processes = {each.process for each in self.trainees}
        logs = (log for log in call_logs(self.run.history) if log.process in processes)
        forms = (log.forms[number] for log in logs for number in set(log.form_numbers))
        return any("_functional_collectives" in frame[0] for form in forms for frame in form.stack)

    def _are_separate_experiments(self, team: list[Trainee]) -> bool:
        """As in a sweep, with a rate for each rank, a cross-validation, or an ensemble whose members are each kept."""
        rates = zip(*([step.learning_rate for step in each.steps[:_WARM_UP_STEPS]] for each in team), strict=False)
        if any(len(set(each)) > 1 for each in rates):
            return True
        if any((p.facts.told_world or 1) > 1 for each in team for p in each.passes_for("training")):
            return False
        if _are_folds(team):
            return True
        history, paths = self.run.history, defaultdict(set)
        for change in history.of(FileChanged):
            if any("/torch/serialization.py" in frame[0] or "safetensors" in frame[0] for frame in change.stack):
                paths[change.path].add(history.actor(change))
        savers = {actor for actors in paths.values() if len(actors) == 1 for actor in actors}
        return all(each.actor in savers for each in team)

    def splits_model_with(self, one: Trainee, other: Trainee) -> bool:
        """Whether two hold parts of one model or of one sequence, and so rightly share their data."""
        shared = {what for what, ranks in one.shared if other.rank in ranks}
        # Between copies of one model, what a layer gathers is other ranks' samples, as for a contrastive loss.
        return "handover" in shared or ("activations" in shared and not self._hold_one_model(one, other))

    def _hold_one_model(self, one: Trainee, other: Trainee) -> bool:
        if groups := self._ddp_groups[one]:
            return all(ranks in groups for what, ranks in one.shared if what == "activations" and other.rank in ranks)
        after = [next((k for m in t.models[:1] for k in m.looks if k.moment == "after"), None) for t in (one, other)]
        return bool(after[0] and after[1] and after[0].digests == after[1].digests)

    @cached_property
    def _ddp_groups(self) -> dict[Trainee, set[tuple[int, ...]]]:
        return {
            each: {t.ranks for model in each.models for t in model.tensors if t.keeper == "ddp" and t.ranks}
            for each in self.trainees
        }

    def are_data_parallel(self, one: Trainee, other: Trainee) -> bool:
        return other.rank in self.team_of(one) and not self.splits_model_with(one, other)

    def holders(self, trainee: Trainee, model: Model, tensor: Tensor) -> frozenset[int | None]:
        """The ranks that should have the same values. Empty if nothing says."""
        if tensor.keeper != "none":
            return frozenset(tensor.ranks or ())
        return frozenset() if model in self._scratch_copies else self._holders_of_the_unwrapped[trainee]

    @cached_property
    def _holders_of_the_unwrapped(self) -> dict[Trainee, frozenset[int | None]]:
        holders = {}
        for trainee in self.trainees:
            team = self.team_of(trainee)
            # A wrapper says which tensors it shards. Where the job does that by hand, it may be any.
            has_wrapper = any(each.keeper == "sharded" for model in trainee.models for each in model.tensors)
            splitting = ("activations", "handover") if has_wrapper else ("activations", "handover", "shards")
            partners = {rank for what, ranks in trainee.shared if what in splitting for rank in ranks}
            peers = [each for each in self.trainees if each.rank in team & partners and each is not trainee]
            is_whole = not self._ddp_groups[trainee] and all(self._hold_one_model(trainee, each) for each in peers)
            holders[trainee] = frozenset(team if is_whole or not peers else ())
        return holders

    @cached_property
    def _scratch_copies(self) -> set[Model]:
        copies = map(scratch.copies_beside_the_model, self._averaging)
        return set().union(*copies, *map(scratch.fitted_to_samples, self.trainees))


def _are_folds(team: list[Trainee]) -> bool:
    """Each holds out a share of its own, and trains on the shares that the others hold out."""
    for each, name in product(rounds_of(team, "evaluation"), ("indices", "samples")):
        folds = {trainee: set(getattr(of_pass, name)) for trainee, of_pass in each.passes.items()}
        whole = set().union(*folds.values())
        if len(folds) == len(team) and len(whole) == sum(map(len, folds.values())):
            trained = ({x for p in trainee.passes_for("training") for x in getattr(p, name)} for trainee in folds)
            if all(own and own <= whole - fold for own, fold in zip(trained, folds.values(), strict=True)):
                return True
    return False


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
