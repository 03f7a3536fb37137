"""The other runs of a run share the machine, and the result is that of making them one after another."""

import os
import signal
import threading
import time
from datetime import datetime

import pytest
from distlab import open_run
from distlab.base.caller import Caller
from distlab.checks.base import Check, Outcome
from distlab.history.history import History
from distlab.history.runs import Run
from distlab.lab import admission, capacity
from distlab.lab.options import Interrupted, RunOptions
from distlab.lab.other_runs import Dropped
from distlab.lab.room import Crowded, Room, Turn
from distlab.protocol.events import JobEnded, Remark, RunStarted, Spawned, VariantRun
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.variants import on_one_rank, with_job
from support.plugins import installed

NAPS = "barrier()\ntime.sleep(float(os.environ.get('NAP', 0)))\nbarrier()"


@pytest.fixture(autouse=True)
def _room_for_eight_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTLAB_QUEUE", str(tmp_path / "queue"))
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "8")
    # Other tests' clusters come and go meanwhile.
    monkeypatch.setattr(capacity, "_available_bytes", lambda: 64 << 30)


def napping(wanted, likely=(), timeout=120):
    """A check that asks for a run with each of these naps."""

    def named(naps, runs):
        scenario = runs.main.scenario.model_copy(update={"timeout": timeout})
        return {f"nap-{each}": with_job(scenario, env={"NAP": str(each)}) for each in naps}

    class Napping(Check):
        name = "napping"

        def variants(self, settings, runs):
            return named(wanted, runs)

        def likely_variants(self, settings, runs):
            return named(likely, runs)

        def judge(self, settings, runs):
            return Outcome(summary=", ".join(f"{name} {run.has_succeeded}" for name, run in runs.variants.items()))

    return installed(Napping)


def overlaps(run):
    """The pairs of its variants whose jobs ran at one time."""
    spans = {}
    for name, each in open_run(run.folder.path).variants.items():
        began = datetime.fromisoformat(each.history.run.started_at).timestamp()
        spans[name] = began, began + each.history.of(JobEnded)[-1].time - each.history.run.time
    return {(a, b) for a in spans for b in spans if a < b and spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]}


def test_runs_are_taken_in_the_order_asked_whichever_ends_first(project_on_each_runtime):
    with napping([3, 0]):
        run = project_on_each_runtime.job(NAPS, check=["napping"]).assert_clean()
        assert overlaps(run) == {("nap-0", "nap-3")}
    assert [each.name for each in run.events(VariantRun)] == ["nap-3", "nap-0"]
    assert run.result.check("napping").summary == "nap-3 True, nap-0 True"


def test_a_run_that_was_made_ahead_in_vain_leaves_nothing(project):
    with napping([0.5], likely=[0, 600]):
        run = project.job(NAPS, check=["napping"]).assert_clean()
    assert [each.name for each in run.folder.variants.iterdir()] == ["nap-0.5"]


def test_a_run_that_timed_out_beside_another_is_made_again_alone(project):
    with napping([600, 0], timeout=1):
        run = project.job(NAPS, check=["napping"])
        assert overlaps(run) == set()
    assert run.result.check("napping").summary.startswith("nap-600 False")


def test_ctrl_c_ends_them_all(project, tmp_path, request):
    # A suite that runs in a script's background has inherited the order to ignore it.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def interrupt():
        while len([*tmp_path.glob("run0/references/*/logs/*.log")]) < 4:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with napping([600, 601]), pytest.raises(Interrupted) as caught:
        project.job(f"print('up', flush=True)\n{NAPS}", check=["napping"])
    assert caught.value.result.check("run").reason_codes == ["interrupted"]
    assert not [*tmp_path.glob("run0/references/*"), *tmp_path.glob("queue/*.ticket")]


def test_an_audit_finds_the_same_side_by_side_as_in_turn(project, monkeypatch):
    def audit(most_ranks):
        monkeypatch.setenv("DISTLAB_MAX_RANKS", most_ranks)
        run = project.job("barrier()\nwrite('out/model.pt', str(RANK))\nbarrier()", audit=True)
        findings = [(each.kind, each.ranks, each.needs, each.runs) for each in run.result.findings]
        return run, (findings, run.result.audit.clusters, list(open_run(run.folder.path).variants))

    (together, found), (in_turn, found_in_turn) = audit("8"), audit("2")
    assert together.kinds == ["write-conflict"] and found == found_in_turn
    assert overlaps(together) and not overlaps(in_turn)


def shaped(**options):
    return load_scenario(None, Overrides.from_options(command="python train.py", warm=True, **options))


def room_after(scenario, *events, took_s=1, gpus="none", runtime="namespaces"):
    start = RunStarted(runtime=runtime, seed=0, project="/", home="/", warm=True, gpus=gpus)
    ending = JobEnded(job="main", how="finished", time=took_s)
    history = History([start, Spawned(process="node0:1", job="main"), *events, ending])
    return Room(Run(scenario, history), capacity.MemoryGauge(), RunOptions(), budget_s=600)


def enters(room, turn):
    """Gives it twenty looks."""
    looks = iter(range(20))

    def require_wanted():
        if next(looks, None) is None:
            raise Dropped

    return room.taking(turn, require_wanted)


def fit_together(room, first, second):
    try:
        with enters(room, Turn(first)), enters(room, Turn(second)):
            return True
    except Dropped:
        return False


@pytest.fixture
def two_idle_cores(monkeypatch):
    monkeypatch.delenv("DISTLAB_MAX_RANKS")
    monkeypatch.setattr(capacity, "rank_limit", lambda caller: 4)
    monkeypatch.setattr(capacity, "runnable", lambda: 0)
    return shaped(ranks_per_node=2)


def test_only_short_warm_runs_take_idle_cores_beyond_the_limit(two_idle_cores, monkeypatch):
    job, cold = two_idle_cores, Remark(kind="cold-start", message="started cold")
    assert fit_together(room_after(job), job, job)
    assert not fit_together(room_after(job), job, job.model_copy(update={"warm": False}))
    for room in (room_after(job, took_s=60), room_after(job, cold), room_after(job, runtime="docker")):
        assert not room.is_for_several and not fit_together(room, job, job)
    monkeypatch.setattr(capacity, "runnable", lambda: 8)
    assert not fit_together(room_after(job), job, job)


def test_a_failure_beyond_the_limit_is_not_trusted_and_a_hang_is(two_idle_cores):
    room, turns = room_after(two_idle_cores), [Turn(two_idle_cores), Turn(two_idle_cores)]
    with enters(room, turns[0]), enters(room, turns[1]):
        with pytest.raises(Crowded), turns[0].ending_with(History([JobEnded(job="main", how="failed")])):
            pass
        with turns[1].ending_with(History([JobEnded(job="main", how="stalled")])):
            pass


def test_runs_that_may_get_real_gpus_never_overlap():
    job, too_few = shaped(), Remark(kind="gpus", message="ran without GPUs")
    assert not fit_together(room_after(job, gpus="real"), job, job)
    assert not fit_together(room_after(job, too_few), job, on_one_rank(job))
    assert fit_together(room_after(job, too_few), job, job)
    simulated = shaped(gpus="simulated")
    assert fit_together(room_after(simulated, gpus="simulated"), simulated, on_one_rank(simulated))


@pytest.mark.parametrize(("used_gib", "fits"), [(20, True), (30, False)])
def test_each_is_taken_to_need_the_memory_that_the_first_run_did(monkeypatch, used_gib, fits):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "1000")
    room = room_after(job := shaped())
    monkeypatch.setattr(capacity, "_available_bytes", lambda: 64 - used_gib << 30)
    room._memory.look()
    assert fit_together(room, job, job) == fits


@pytest.mark.parametrize(("nodes", "fits"), [(4, True), (5, False)])
def test_they_leave_room_for_the_users_other_runs(nodes, fits):
    room = room_after(job := shaped())
    with admission.admit(shaped(nodes=nodes), Caller.now(), None):
        assert fit_together(room, job, job) == fits
