"""The fault `preempt`. Most of these jobs need no torch."""

import re
import textwrap

import pytest
from distlab.base.errors import ScenarioError
from distlab.protocol.events import FaultFired, Preempted, Spawned
from distlab.scenario.loading.loader import load_scenario

# The first attempt waits to be preempted, and the next ends at once.
LIFE = """
import signal
IS_AGAIN = os.path.exists(f"began{RANK}")
write(f"began{RANK}")

def wait_for_it():
    barrier()
    if IS_AGAIN:
        tell(saved=RANK == 0 and os.path.exists("saved"))
        sys.exit()
    print("waiting", flush=True)
    while True:
        time.sleep(0.01)
"""
WAITING = {"output": "waiting", "rank": 0}


def preempted(project, body, preempt=None, **options):
    faults = [{"preempt": preempt, "when": WAITING}]
    return project.job(LIFE + textwrap.dedent(body) + "\nwait_for_it()", **{"faults": faults, **options})


def summary(run, check="faults"):
    return run.result.check(check).summary


SAVES_AND_EXITS = """
def save(*_):
    if RANK == 0:
        time.sleep(0.3)
        write("saved")
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
"""


def test_a_handler_saves_and_the_job_starts_again_without_waiting_for_the_grace(project_on_each_runtime):
    run = preempted(project_on_each_runtime, SAVES_AND_EXITS, {"signal": "SIGUSR1", "grace": "1h"}).assert_clean()
    (event,) = run.events(Preempted)
    assert (event.signal, event.attempt, event.outlasted, len(event.handlers)) == ("USR1", 1, [], 2)
    assert event.signalled_at == run.events(FaultFired)[0].time
    assert run.facts(0) == {"saved": True} and "ended in time after SIGUSR1" in summary(run)


@pytest.mark.parametrize("preempt", [{"signal": "KILL"}, {"grace": 0}], ids=["kill", "no-grace"])
def test_with_no_warning_no_handler_runs(project, preempt):
    run = preempted(project, SAVES_AND_EXITS, preempt).assert_clean()
    assert run.facts(0) == {"saved": False} and run.events(Preempted)[0].signal == "KILL"


@pytest.mark.parametrize("watched", [True, False])
def test_a_job_with_no_handler_dies_and_that_is_no_finding(project, watched):
    run = preempted(project, "", {"grace": "1h"}, watched=watched, set={"jobs.main.independent": True})
    assert not run.result.findings and "no handler for SIGTERM" in summary(run)


def test_a_rank_behind_a_shell_gets_the_signal_and_its_workers_do_not(project):
    project.write("run.sh", "python job.py\necho the shell went on\n")
    body = SAVES_AND_EXITS + "worker = subprocess.Popen(['sh', '-c', 'trap \"echo worker hit\" TERM; sleep 9 & wait'])"
    run = preempted(project, body, command="sh run.sh").assert_clean()
    assert run.facts(0) == {"saved": True} and "worker hit" not in run.log(0)
    assert run.log(0).count("the shell went on") == 2


@pytest.mark.parametrize(
    ("handler", "words", "path"),
    [
        ("time.sleep(600)", "was still in its handler", None),
        ("file = open('last.pt', 'w'); time.sleep(600)", "was still writing last.pt", "last.pt"),
        ("write('last.tmp'); time.sleep(600); os.rename('last.tmp', 'last.pt')", "was still in its handler", None),
    ],
    ids=["before", "within", "before-the-rename"],
)
def test_a_handler_that_outlasts_its_grace_is_named(project, handler, words, path):
    body = f"def slow(*_):\n    {handler}\nif RANK == 1:\n    signal.signal(signal.SIGTERM, slow)"
    finding = preempted(project, body, {"grace": 1}).only("grace-outlasted", [1])
    assert words in finding.message and (finding.source, finding.path) == (project.line_of("600"), path)


def test_a_flag_that_is_never_acted_on_outlasts_the_grace(project):
    finding = preempted(project, "signal.signal(signal.SIGTERM, lambda *_: None)", {"grace": 0.5}).only(
        "grace-outlasted"
    )
    assert "had saved nothing" in finding.message


def test_a_job_that_saves_and_runs_on_gets_a_note(project):
    run = preempted(project, "signal.signal(signal.SIGTERM, lambda *_: write(f'saved{RANK}'))", {"grace": 2})
    assert [note.kind for note in run.assert_passed().result.notes] == ["preemption"]


@pytest.mark.parametrize(
    "body", ["signal.signal(signal.SIGUSR1, signal.SIG_IGN)", "import faulthandler as f; f.register(signal.SIGUSR1)"]
)
def test_what_is_no_handler_of_the_jobs_outlasts_nothing(project, body):
    preempted(project, body, {"signal": "USR1", "grace": 0.3}).assert_clean()


def test_a_handler_that_raises_gets_a_note(project):
    run = preempted(project, "signal.signal(signal.SIGTERM, lambda: None)").assert_passed()
    assert "raised TypeError" in run.result.notes[0].message


def test_a_failure_of_the_next_attempt_is_a_finding_as_usual(project):
    body = SAVES_AND_EXITS + "if IS_AGAIN:\n    open('saved')"
    finding = preempted(project, body).only("missing-on-node", [1])
    assert finding.path == "saved" and "after the job was preempted" in finding.evidence[-1]


def test_preemptions_follow_one_another_with_other_commands_and_sizes(project):
    body = "barrier()\nprint('life', *sys.argv[1:], WORLD, NODE, flush=True)\ntime.sleep(600 * (WORLD > 1))"
    when = {"output": "life", "rank": 0}
    faults = [
        {"preempt": {"nodes": 3, "command": "python job.py again"}, "when": when},
        {"preempt": {"nodes": 1}, "when": when},
    ]
    run = project.job(body, nodes=3, faults=faults, set={"jobs.main.nodes": ["node1", "node2"]}).assert_clean()
    assert run.log(0).splitlines() == ["life 2 node1", "life again 3 node1", "life again 1 node1"]
    assert [each.attempt for each in run.events(Preempted)] == [1, 2]
    assert "1 rank on 1 node" in summary(run, "run")


def test_a_job_that_comes_after_waits_for_the_last_attempt(project):
    later = {"jobs.report": {"command": "python -c pass", "after": "main", "nodes": ["node0"], "launcher": "env"}}
    run = preempted(project, "", set=later).assert_clean()
    assert min(each.time for each in run.events(Spawned) if each.job == "report") > run.events(Preempted)[0].time


def test_a_port_that_only_the_quick_restart_finds_taken_is_not_the_jobs_fault(project):
    body = """
    if RANK == 0:
        server = socket.socket()
        server.bind(("", 5000))
        server.listen()
        server.accept()[0].close()
    else:
        dial(MASTER, 5000).recv(1)
    """
    assert "SO_REUSEADDR" in preempted(project, body).unknown()


TRAINS = """
import signal
warned = []
signal.signal(signal.SIGTERM, lambda *_: warned.append(1))
signal.signal(signal.SIGUSR1, lambda *_: warned.append(1))
dist.init_process_group("gloo")
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first = 0
if os.path.exists("ck/last.pt"):
    first, weights = torch.load("ck/last.pt")
    model.load_state_dict(weights)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
for step in range(first + 1, 1000):
    wrapped(torch.rand(4, 2)).sum().backward()
    optimizer.step()
    print("done", step, flush=True)
    if warned and RANK:
        sys.exit(1)
    if warned:
        # torchrun has seen the other rank fail by now.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(1)
        torch.save((step, model.state_dict()), "ck/last.pt")
        sys.exit(1)
"""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"launcher": "torchrun", "nodes": 1, "ranks_per_node": 2},
        pytest.param({"launcher": "torchrun", "ranks_per_node": 2, "warm": False}, marks=pytest.mark.sweep),
        pytest.param({"launcher": "torchrun", "jobs.main.options": {"max-restarts": 2}}, marks=pytest.mark.sweep),
        pytest.param(
            {"launcher": "per-node", "nodes": 1, "ranks_per_node": 2, "command": "torchrun --nproc-per-node 2 job.py"},
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["env", "torchrun", "cold", "elastic", "own-torchrun"],
)
def test_the_warning_comes_at_its_step_and_until_counts_the_next_attempts_steps(project, options):
    faults = [{"preempt": {"signal": "USR1"}, "when": {"step": 5}}]
    run = project.torch_job(TRAINS, shared="ck", faults=faults, until_step=3, **options).assert_passed()
    assert re.findall(r"done (\d+)", run.log(0)) == list("1234567")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"preempt": {"signal": "TREM"}}, "TERM"),
        ({"preempt": {"nodes": 3}}, "the cluster has only 2"),
        ({"preempt": {"job": "other"}}, "other"),
        ({"preempt": {}, "for": 3}, "set `grace`"),
        ({"preempt": {}, "when": {"step": 1, "part": 1}}, "needs `writing`"),
        ({"preempt": {}, "when": {"writing": "a", "part": 2}}, "part"),
    ],
)
def test_what_cannot_be_is_refused(fault, words):
    with pytest.raises(ScenarioError, match=words):
        load_scenario({"jobs": {"main": {"command": "true"}}, "faults": [fault]})


def test_a_hang_of_the_next_attempt_is_found_and_placed_in_it(project):
    body = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: dist.barrier() if RANK else sys.exit())
    dist.init_process_group("gloo")
    is_again = os.path.exists("began")
    write("began")
    dist.barrier()
    if is_again:
        dist.recv(torch.zeros(1), 1 - RANK)
    print("waiting", flush=True)
    time.sleep(600)
    """
    run = project.torch_job(body, faults=[{"preempt": None, "when": WAITING}], hang_after=1)
    assert run.only("hang", [0, 1]).source == project.line_of("dist.recv")
