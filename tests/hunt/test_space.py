import pytest
from distlab.scenario.model.document import document_of
from distlab.scenario.model.resolving import resolve
from distlab.trials.space import Space
from distlab.trials.trial import Trial
from hypothesis import given, settings
from support.hunts import trials


def space_of(jobs, **document):
    jobs = {name: {"command": "python job.py", **job} for name, job in jobs.items()}
    return Space(resolve({"project": "/project", "jobs": jobs, **document}))


def busy_space():
    jobs = {
        "server": {"background": True, "nodes": ["node0"]},
        "train": {"ranks_per_node": [2, 1, 2], "options": {"nproc_per_node": 2, "max-restarts": 1}},
        "evaluate": {"after": "train"},
    }
    metrics = [{"published": {"recorded": "loss", "rank": rank}, "equals": 1} for rank in (0, 4)]
    until = {"output": "done", "rank": 4}
    return space_of(jobs, cluster={"nodes": 3}, checks={"metrics": metrics}, until=until, expect=["hang"])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(trials)
def test_every_trial_is_a_valid_scenario_of_its_shape(trial):
    space = busy_space()
    assert space.why_not(trial) is None
    scenario = space.scenario_for(trial)
    assert resolve(document_of(scenario)) == scenario
    assert tuple(scenario.ranks_by_node("train").values()) == trial.shape
    assert set(scenario.ranks_by_node("evaluate").values()) == {1}
    assert len(scenario.checks["metrics"].root) == (2 if sum(trial.shape) > 4 else 1)
    assert scenario.expect is None


def test_torchruns_flags_for_the_shape_give_way():
    assert busy_space().scenario_for(Trial((1, 1))).jobs["train"].options == {"max-restarts": 1}


def test_a_warm_start_keeps_the_launcher():
    scenario = space_of({"train": {}}).scenario_for(Trial((1, 1)))
    assert resolve({**document_of(scenario), "warm": True}).jobs["train"].launcher == "torchrun"


@pytest.mark.parametrize(
    ("jobs", "shape", "why"),
    [
        ({"a": {"nodes": ["node0"]}, "b": {"nodes": ["node1"]}}, (2, 2), "every job names its own nodes"),
        ({"a": {}, "b": {"nodes": ["node1"]}}, (2,), "there is no node 'node1'"),
        ({"a": {"launcher": "sbatch"}}, (1,), "the batch script fixes the shape"),
    ],
)
def test_a_shape_that_would_change_the_job_is_refused(jobs, shape, why):
    assert why in space_of(jobs).why_not(Trial(shape))
