"""The trigger `step`, for `until` and for faults."""

import textwrap

import pytest
from distlab.base.errors import ScenarioError
from distlab.history.runs import Run
from distlab.history.training.reading import read_trainees
from distlab.protocol.events import FaultFired
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides

# It prints a step's number once the weights have changed, before the lab can hold it.
MODEL = """
dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=1)
optimizer.register_step_post_hook(lambda *_: tell(steps=int(weight.item())))

def step():
    weight.grad = -torch.ones(1)
    optimizer.step()

dist.barrier()
"""
UNCHECKED = {"skip": ["data", "replicas"]}


def train(project, body, **options):
    return project.torch_job(MODEL + textwrap.dedent(body), **UNCHECKED | options)


def steps(run, ranks=2):
    return [run.facts(rank).get("steps", 0) for rank in range(ranks)]


def summary(run, check="run"):
    return run.assert_passed().result.check(check).summary


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_a_fast_rank_waits_for_a_slow_one_that_takes_longer_than_the_patience(project, warm):
    run = train(project, "while True:\n    time.sleep(RANK * 0.5)\n    step()", until_step=8, hang_after=1, warm=warm)
    assert "ran until every rank had taken optimizer step 8 and no more" in summary(run)
    assert steps(run) == [8, 8]


def test_the_checks_see_the_last_step_and_the_stored_scenario_stops_there_again(project):
    body = """
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        model(torch.rand(4, 2)).sum().backward()
        optimizer.step()
    """
    first = project.torch_job(body, until_step=230)
    for run in (first, project.run(first.folder.path / "scenario.yaml")):
        assert "230" in summary(run, "replicas") and summary(run, "collectives")
        stored = Run(load_scenario(run.folder.path / "scenario.yaml"), run.folder.read_history(), run.folder.path)
        assert [len(each.steps) for each in read_trainees(stored)] == [230, 230]


def test_a_job_that_ends_first_is_judged_whole_and_tests_no_fault(project):
    assert "finished before optimizer step 5" in summary(train(project, "step()", until_step=5))
    run = train(project, "step()", faults=[{"kill": {"rank": 1}, "when": {"step": 5}}])
    assert "until every rank has taken optimizer step 5" in run.unknown()


def test_a_rank_that_has_finished_is_named_and_not_waited_for(project):
    run = train(project, "for _ in range(2 if RANK else 100):\n    step()", until_step=5)
    assert "except rank 1, which had finished" in summary(run) and steps(run) == [5, 2]


IDLE_RANK = "time.sleep(600 * RANK)\nwhile True:\n    step()"


def test_a_rank_that_never_gets_there_makes_it_unknown(project):
    run = train(project, IDLE_RANK, until_step=3, hang_after=1)
    assert f"rank 1 still ran at {project.line_of('600')}" in run.unknown() and steps(run) == [3, 0]
    assert run.result.check("run").reason_codes == ["not-reached"]


def test_one_rank_can_be_named(project):
    run = train(project, IDLE_RANK, until={"step": 3, "rank": 0})
    assert "until rank 0 had taken optimizer step 3" in summary(run) and steps(run) == [3, 0]


def test_a_fault_comes_between_two_steps_of_every_rank(project):
    body = """
    for number in range(1, 7):
        time.sleep(0.1 * RANK)
        step()
        tell(**{f"after {number}": time.monotonic()})
    """
    faults = [{"pause": {"rank": 1}, "when": {"step": 2}, "for": 0.2}, {"kill": {"rank": 0}, "when": {"step": 4}}]
    run = train(project, body, faults=faults)
    assert [each.kind for each in run.events(FaultFired)] == ["pause", "kill"]
    assert "fired just after optimizer step 4" in summary(run, "faults")
    assert steps(run) == [4, 6] and "after 4" not in run.facts(0)
    assert run.facts(0)["after 2"] > run.facts(1)["after 1"]


def test_ranks_that_torchrun_starts_again_count_from_one(project):
    body = """
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], dist.FileStore("store"))
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=WORLD)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(1, 100):
        model(torch.rand(4, 2)).sum().backward()
        optimizer.step()
        print("done", number, flush=True)
    """
    shape = {"nodes": 1, "ranks_per_node": 2, "launcher": "torchrun", "jobs.main.options": {"max_restarts": 1}}
    run = project.torch_job(body, until_step=5, faults=[{"kill": {"rank": 1}, "when": {"step": 3}}], **shape)
    assert "step 5 and no more" in summary(run) and summary(run, "collectives")
    assert [line[5:] for line in run.log(1).splitlines() if line.startswith("done")] == list("121234")


def test_a_fault_that_cannot_be_exact_does_not_fire_and_the_job_goes_on(project):
    body = "for _ in range(0 if RANK else 5):\n    step()\ndist.barrier()"
    run = train(project, body, faults=[{"kill": {"rank": 0}, "when": {"step": 2}}], hang_after=1)
    assert "did not fire just after optimizer step 2: rank 1 did not get there" in run.unknown()
    assert steps(run) == [5, 0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"until_step": 0}, "--until-step.*1"),
        ({"until_step": True}, "--until-step"),
        ({"until_step": 3, "until": "step 3"}, "give one of them"),
        ({"until": {"step": 2, "after": 1}}, "after and step"),
        ({"until": {"step": 2, "rank": 9}}, "there is no rank 9"),
    ],
)
def test_bad_steps_are_refused(tmp_path, options, words):
    with pytest.raises(ScenarioError, match=words):
        load_scenario(None, Overrides.from_options(command="python train.py", **options), base=tmp_path)


def test_a_job_whose_steps_cannot_be_counted_is_not_blamed_for_running_on(project):
    body = """
    dist.init_process_group("gloo")
    del sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
    torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    time.sleep(600)
    """
    assert "could not be stopped at a step" in project.torch_job(body, until_step=3, timeout=6, **UNCHECKED).unknown()
