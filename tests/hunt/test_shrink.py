import random

from distlab.hunt.shrink import shrink, smaller
from distlab.trials.trial import Trial
from hypothesis import given, settings, strategies
from support.hunts import INGREDIENTS, trials

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@seeded
@given(trials, strategies.integers(), strategies.floats(0, 1))
def test_on_any_job_it_ends_on_a_failing_trial_with_none_below(trial, seed, share_failing):
    def fails(each):
        return random.Random(f"{seed} {each}").random() < share_failing

    asked = []
    path = [trial, *shrink(trial, lambda each: asked.append(each) or fails(each))]
    assert all(map(fails, path[1:]))
    assert [each.size for each in path] == sorted({each.size for each in path}, reverse=True)
    assert not any(map(fails, smaller(path[-1])))
    assert len(asked) == len(set(asked))


@seeded
@given(trials, strategies.data())
def test_it_finds_exactly_what_a_bug_needs(trial, data):
    nodes = data.draw(strategies.integers(1, len(trial.shape)))
    ranks = data.draw(strategies.integers(nodes, sum(trial.shape)))
    needed = tuple(each for each in trial.ingredients if data.draw(strategies.booleans()))

    def fails(each):
        return len(each.shape) >= nodes and sum(each.shape) >= ranks and all(x in each.ingredients for x in needed)

    smallest = [trial, *shrink(trial, fails)][-1]
    assert (sum(smallest.shape), smallest.ingredients) == (ranks, needed)
    assert len(smallest.shape) >= nodes


@seeded
@given(trials)
def test_every_step_is_a_cluster_and_adds_no_condition(trial):
    for each in smaller(trial):
        assert each.shape and min(each.shape) >= 1
        assert all(ingredient in trial.ingredients for ingredient in each.ingredients)


def test_a_common_bug_on_a_large_cluster_takes_few_runs():
    asked = []
    large = Trial((8,) * 16, tuple(INGREDIENTS[:4]))
    *_, smallest = shrink(large, lambda each: asked.append(each) or len(each.shape) > 1)
    assert smallest == Trial((1, 1))
    assert len(asked) <= 6
    assert max(sum(each.shape) for each in asked) == 2
