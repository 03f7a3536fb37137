"""Random trials, and a model of a buggy job to hunt in the place of a cluster."""

from dataclasses import dataclass, field

from distlab.history.result import FAILURE_KINDS, Finding
from distlab.hunt.search import OutOfTime
from distlab.hunt.sighting import Sighting
from distlab.scenario.model import conditions
from distlab.scenario.model.faults import Fault
from distlab.trials.leads import Leads
from distlab.trials.trial import Trial
from hypothesis import strategies

INGREDIENTS = [*(kind() for kind in conditions.CONDITIONS.values()), Fault.model_validate({"kill": {"rank": 0}})]

shapes = strategies.lists(strategies.integers(1, 8), min_size=1, max_size=8).map(tuple)
ingredients = strategies.lists(strategies.sampled_from(INGREDIENTS), max_size=5, unique_by=id).map(tuple)
trials = strategies.builds(Trial, shapes, ingredients)


@dataclass
class Bug:
    kind: str
    source: str = "train.py:1"
    nodes: int = 1
    ranks: int = 1
    conditions: tuple[str, ...] = ()

    def shows(self, trial):
        names = {getattr(each, "name", "fault") for each in trial.ingredients}
        return len(trial.shape) >= self.nodes and sum(trial.shape) >= self.ranks and names >= set(self.conditions)

    @property
    def finding(self):
        return Finding(kind=self.kind, message=f"{self.kind} at {self.source}", job="main", source=self.source)


@dataclass
class Model:
    """Stands for `LabRunner`, with a budget that is counted in runs. Only the first of a job's failures shows."""

    bugs: list
    leads: Leads = field(default_factory=Leads)
    budget: int = 10_000
    runs: list = field(default_factory=list)

    def run(self, trial, purpose):
        if purpose != "start" and len(self.runs) >= self.budget:
            raise OutOfTime
        self.runs.append((purpose, trial))
        return self.look(trial, purpose)

    def confirm(self, trial, like):
        self.runs.append(("confirm", trial))
        return self.look(trial, "confirm")

    def look(self, trial, purpose):
        return self.sighting([bug for bug in self.bugs if bug.shows(trial)])

    def sighting(self, bugs, **details):
        fatal = [bug for bug in bugs if bug.kind in FAILURE_KINDS][:1]
        findings = [bug.finding for bug in fatal + [bug for bug in bugs if bug.kind not in FAILURE_KINDS]]
        return Sighting("fail" if findings else "pass", findings, leads=self.leads, has_failed=bool(fatal), **details)
