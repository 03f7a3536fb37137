"""The search, against a model of a job."""

import pytest
from distlab.history.result import Finding
from distlab.hunt.plan import Scope
from distlab.hunt.search import Search
from distlab.hunt.sighting import Sighting
from distlab.scenario.model.resolving import resolve
from distlab.trials.causes import cause_of, group_by_cause
from distlab.trials.leads import Leads
from distlab.trials.space import Space
from hypothesis import given, settings, strategies
from support.hunts import Bug, Model

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
MILD = ["shared-disk", "port-thief", "shuffled-ranks", "late-node", "clock-skew"]
HARSH = {"loopback-hostname", "no-dns", "second-nic", "firewall", "nat", "busy-ports"}
BUSY = Leads(probes_ports=True, fixed_ports=frozenset([8000]), writes=3)

bugs = strategies.builds(
    Bug,
    strategies.sampled_from(["rank-failed", "write-conflict", "non-zero-writer", "metric-mismatch"]),
    strategies.integers(1, 99).map("train.py:{}".format),
    strategies.integers(1, 2),
    strategies.integers(2, 4),
    strategies.lists(strategies.sampled_from(MILD), max_size=2, unique=True).map(tuple),
)


def search(model, harsh=False, first=False, **document):
    scenario = resolve({"project": "/project", "jobs": {"main": {"command": "python train.py"}}, **document})
    return Search(Space(scenario), model, Scope(harsh), first).run()


def tried(model):
    return {each.name for _, trial in model.runs for each in trial.ingredients}


def gaps(outcome):
    return " ".join(f"{what}: {why}" for what, why in outcome.not_covered)


@seeded
@given(bugs)
def test_any_one_bug_is_found_at_its_smallest(bug):
    outcome = search(Model([bug], BUSY))
    (failure,) = outcome.failures
    assert (outcome.verdict, failure.is_settled, failure.is_smallest, failure.runs) == ("fail", True, True, 4)
    assert (len(failure.trial.shape) >= bug.nodes, sum(failure.trial.shape)) == (True, bug.ranks)
    assert {each.name for each in failure.trial.ingredients} == set(bug.conditions)


@seeded
@given(strategies.lists(bugs, max_size=4, unique_by=lambda bug: bug.source), strategies.integers(0, 60))
def test_on_any_budget_each_failure_is_real_reported_once_and_every_trial_accounted_for(planted, budget):
    model = Model(planted, BUSY, budget)
    outcome = search(model)
    by_source = {bug.source: bug for bug in planted}
    sources = [failure.findings[0].source for failure in outcome.failures]
    assert len(sources) == len(set(sources))
    assert all(by_source[each.findings[0].source].shows(each.trial) and each.is_confirmed for each in outcome.failures)
    assert (outcome.verdict == "pass") == (not outcome.failures)
    assert sum(purpose != "confirm" for purpose, _ in model.runs) <= max(budget, 2)
    everything = set(map(str, search(Model([], BUSY)).covered))
    assert everything <= set(map(str, outcome.covered)) | {what for what, _ in outcome.not_covered}


def test_one_rank_runs_first_and_a_plain_bug_ends_the_search():
    model = Model([Bug("rank-failed")])
    outcome = search(model)
    assert str(model.runs[0][1]) == "1 node of 1 rank"
    assert [each.is_plain for each in outcome.failures] == [True]
    assert "search" not in dict(model.runs)
    assert "the rank-failed would end the job first" in gaps(outcome)


def test_a_job_that_needs_a_peer_has_no_bug_and_keeps_its_shape():
    class NeedsTwo(Model):
        def look(self, trial, purpose):
            return self.sighting([] if sum(trial.shape) == 2 else [Bug("rank-failed")])

    model = NeedsTwo([])
    outcome = search(model)
    assert (outcome.verdict, {trial.shape for _, trial in model.runs[1:]}) == ("pass", {(1, 1)})
    assert "on one rank only" in outcome.notes[0]
    assert "other shapes" in gaps(outcome)


def test_a_check_that_holds_for_one_size_alone_is_no_bug_at_the_others():
    class CountsTwo(Model):
        def look(self, trial, purpose):
            return self.sighting([] if sum(trial.shape) == 2 else [Bug("metric-mismatch")])

    outcome = search(CountsTwo([]))
    assert {outcome.verdict, *(each.verdict for each in outcome.covered.values())} == {"pass"}
    assert "2 nodes of 2 ranks: it fails as one rank does" in gaps(outcome)


def test_the_history_says_which_conditions_are_tried():
    idle, busy = Model([]), Model([], BUSY)
    assert "port-thief: no rank was seen" in gaps(search(idle))
    search(busy)
    assert tried(busy) - tried(idle) == {"port-thief", "shared-disk", "slow-disk"}


@pytest.mark.parametrize("name", sorted(HARSH))
def test_a_harsh_condition_is_tried_only_on_request(name):
    bug = Bug("unreachable", nodes=2, conditions=(name,))
    outcome = search(Model([bug], BUSY))
    assert outcome.verdict == "pass"
    assert name in gaps(outcome)
    (failure,) = search(Model([bug], BUSY), harsh=True).failures
    assert [each.name for each in failure.trial.ingredients] == [name]


def test_the_scenarios_own_conditions_and_faults_are_shrunk_too():
    cluster = {"nodes": 4, "conditions": ["no-dns", "nat"]}
    model = Model([Bug("unreachable", nodes=2, conditions=("nat",))])
    (failure,) = search(model, cluster=cluster, faults=[{"kill": {"rank": 0}}]).failures
    assert str(failure.trial) == "2 nodes of 1 rank, with nat"


def test_first_stops_at_one_failure():
    planted = [Bug("write-conflict", "a.py:1", ranks=2), Bug("metric-mismatch", "b.py:1", ranks=4)]
    assert len(search(Model(planted)).failures) == 2
    outcome = search(Model(planted), first=True)
    assert len(outcome.failures) == 1
    assert "--first" in gaps(outcome)


def test_a_failure_that_a_cold_start_does_not_show_is_unknown():
    class OnlyWarm(Model):
        def look(self, trial, purpose):
            return self.sighting([] if purpose == "confirm" else [bug for bug in self.bugs if bug.shows(trial)])

    outcome = search(OnlyWarm([Bug("hang", ranks=2)]))
    assert (outcome.verdict, [each.is_confirmed for each in outcome.failures]) == ("unknown", [False])


def test_a_step_that_failed_by_luck_is_taken_back():
    class Lucky(Model):
        def look(self, trial, purpose):
            is_luck = purpose == "shrink" and trial.shape == (2,)
            return self.sighting(self.bugs if len(trial.shape) > 1 or is_luck else [])

    (failure,) = search(Lucky([Bug("hang")])).failures
    assert (failure.trial.shape, failure.is_settled) == ((1, 1), True)


def test_a_race_for_a_file_is_widened_though_it_has_always_shown():
    class Racy(Model):
        def look(self, trial, purpose):
            return self.sighting(self.bugs, racing_writer=("main", 0)) if sum(trial.shape) > 1 else self.sighting([])

    (failure,) = search(Racy([Bug("rank-failed")])).failures
    assert [each.name for each in failure.trial.ingredients] == ["slow-disk"]


def test_a_job_that_cannot_be_tested_is_unknown():
    class WantsGpu(Model):
        def look(self, trial, purpose):
            return Sighting("unknown", reason="pass --gpus simulated")

    model = WantsGpu([])
    outcome = search(model)
    assert (outcome.verdict, outcome.reason, len(model.runs)) == ("unknown", "pass --gpus simulated", 2)


def test_one_rank_alone_is_no_pass():
    outcome = search(Model([], budget=0), cluster={"nodes": 1})
    assert outcome.verdict == "unknown"
    assert "--budget" in outcome.reason


@pytest.mark.parametrize("at", range(8))
def test_an_interruption_keeps_what_was_seen_and_is_no_pass(at):
    class Interrupted(Model):
        def look(self, trial, purpose):
            if len(self.runs) > at:
                raise KeyboardInterrupt
            return super().look(trial, purpose)

    outcome = search(Interrupted([Bug("write-conflict", nodes=2)]))
    assert outcome.interrupted and outcome.verdict != "pass"
    assert len(outcome.failures) == (at >= 2)


def finding(kind, source=None, path=None, job="main", **details):
    return Finding(kind=kind, message="", job=job, source=source, path=path, **details)


def test_findings_of_one_line_one_file_or_one_librarys_folder_are_one_bug():
    findings = [
        finding("rank-failed", "train.py:9"),
        finding("non-zero-writer", "train.py:20", "logs/a"),
        finding("non-zero-writer", "train.py:21", "logs/b"),
        finding("write-conflict", "train.py:9", "out/model.pt"),
        finding("non-zero-writer", None, "logs/db/LOG"),
        finding("metric-mismatch", "train.py:30"),
        finding("rank-failed", "train.py:9", job="other"),
    ]
    groups = [[findings.index(each) for each in group] for group in group_by_cause(findings)]
    assert groups == [[0, 3], [1, 2, 4], [5], [6]]


def test_a_cause_outlives_ranks_ports_and_numbers_in_paths():
    one = finding("write-conflict", path="out/3f9a01bc77/step-10.pt", ranks=[0, 1], port=40001)
    other = finding("write-conflict", path="out/aa01bcde42/step-200.pt", ranks=[2, 3], port=40002)
    assert cause_of(one) == cause_of(other) != cause_of(finding("write-conflict", path="out/log.txt"))
