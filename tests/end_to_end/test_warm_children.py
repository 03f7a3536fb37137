"""The ranks that a job starts itself are warm too, and neither they nor their parent can tell."""

import pytest

IS_WARM = "import sys; IS_WARM = 'torch' in sys.modules\nimport json, os, signal, socket, subprocess, time\n"
PRELUDE = IS_WARM + "def tell(**facts): print('FACTS', json.dumps(facts))\n"
OWN_RANKS = {"launcher": "per-node", "nodes": 1, "ranks_per_node": 2, "warm": True}

PORTRAIT = """
import resource
if "LOCAL_RANK" in os.environ:
    os.write(int(sys.argv[1]), sys.stdin.buffer.read())
    tell(
        is_warm=IS_WARM,
        folder=os.getcwd(),
        environment=dict(os.environ),
        parent=os.getppid() == int(sys.argv[2]),
        umask=os.umask(0),
        limit=resource.getrlimit(resource.RLIMIT_NOFILE),
        niceness=os.nice(0),
        signals=[str(signal.getsignal(each)) for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)],
        blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    )
    print("apart", file=sys.stderr)
    sys.exit(7)
os.umask(0o027), os.nice(1), resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
signal.signal(signal.SIGHUP, signal.SIG_IGN)
ours, theirs = os.pipe()
command = [sys.executable, __file__, str(theirs), str(os.getpid())]
environment = {name: os.environ[name] for name in os.environ if "INDUCTOR" not in name} | {"LOCAL_RANK": "1"}
done = subprocess.run(command, env=environment, cwd="/tmp", input=b"in", capture_output=True, pass_fds=[theirs])
os.close(theirs)
print(done.stdout.decode())
tell(status=done.returncode, errors=done.stderr.decode(), passed=open(ours).read())
"""


def test_a_child_has_all_that_it_would_inherit(project_on_each_runtime):
    runs = [project_on_each_runtime.job(PORTRAIT, PRELUDE, **OWN_RANKS | {"warm": each}) for each in (False, True)]
    cold, warm = (run.facts(0) for run in runs)
    warm["environment"].pop("TORCHINDUCTOR_CACHE_DIR", None)
    assert (cold["status"], cold["passed"], cold["is_warm"]) == (7, "in", False)
    assert warm == cold | {"is_warm": True}


SIGNALLED = """
if "LOCAL_RANK" in os.environ:
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))
    print(IS_WARM, flush=True)
    time.sleep(60)
statuses = []
for send, number in [(send, each) for send in (os.kill, os.killpg) for each in (15, 9, signal.SIGUSR1, signal.SIGSEGV)]:
    env = os.environ | {"LOCAL_RANK": "1"}
    child = subprocess.Popen([sys.executable, __file__], env=env, stdout=subprocess.PIPE, start_new_session=True)
    assert child.stdout.readline() == b"True\\n"
    send(child.pid, number)
    statuses.append(child.wait())
    assert child.stdout.read() == b""
tell(statuses=statuses)
"""


def test_signals_reach_a_child_and_its_parent_sees_how_it_ended(project):
    assert project.job(SIGNALLED, PRELUDE, **OWN_RANKS).facts(0) == {"statuses": [-15, -9, 9, -11] * 2}


SPAWNING = """
import torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, shared):
    dist.init_process_group("gloo", "tcp://localhost:29511", rank=rank, world_size=2)
    shared[rank] = rank + 1
    tell(is_warm=IS_WARM, hash=hash("a"), number=torch.rand(1).item())
    dist.barrier()
    {then}
    dist.barrier()

if __name__ == "__main__":
    mp.spawn(work, args=(shared := torch.zeros(2).share_memory_(),), nprocs=2)
    assert shared.tolist() == [1, 2]
"""


def test_the_ranks_of_mp_spawn_are_warm_and_share_nothing_but_what_they_are_given(project):
    run = project.job(SPAWNING.format(then="pass"), PRELUDE, **OWN_RANKS).assert_clean()
    first, second = run.facts(0), run.facts(1)
    assert first["is_warm"] and second["is_warm"]
    assert first["hash"] != second["hash"] and first["number"] != second["number"]


def test_one_of_them_that_fails_is_blamed(project):
    run = project.job(SPAWNING.format(then="1 / (1 - rank)"), PRELUDE, **OWN_RANKS)
    assert run.only("rank-failed", [1]).source == project.line_of("1 / (1 - rank)")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_one_of_them_that_exits_is_blamed_at_its_own_line(project, method):
    body = SPAWNING.format(then="rank and sys.exit(3)").replace("mp.spawn", "mp.start_processes")
    run = project.job(body.replace("nprocs=2", f"nprocs=2, start_method={method!r}"), PRELUDE, **OWN_RANKS)
    assert run.only("rank-failed", ranks=[1]).source == project.line_of("sys.exit(3)")


def test_they_are_interrupted_when_their_parent_dies(project):
    body = """
    import torch.multiprocessing as mp

    def work(_):
        try:
            print(IS_WARM, flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted", flush=True)

    if sys.argv[1:] and __name__ == "__main__":
        mp.spawn(work)
    elif __name__ == "__main__":
        env = os.environ | {"LOCAL_RANK": "0"}
        parent = subprocess.Popen([sys.executable, __file__, "parent"], env=env, stdout=subprocess.PIPE, text=True)
        first = parent.stdout.readline()
        parent.kill()
        tell(lines=[first, parent.stdout.readline()])
    """
    assert project.job(body, PRELUDE, **OWN_RANKS).facts(0) == {"lines": ["True\n", "interrupted\n"]}


def test_a_ranks_helper_and_a_child_that_a_fork_would_not_match_are_cold(project):
    project.write("child.py", IS_WARM + "print(IS_WARM)")
    body = "tell(child=subprocess.getoutput('{} python child.py'))"
    assert project.job(body.format(""), PRELUDE, nodes=1, ranks_per_node=2, warm=True).facts(0) == {"child": "False"}
    for variables, is_warm in (("LOCAL_RANK=1", "True"), ("LOCAL_RANK=1 PYTHONHASHSEED=1", "False")):
        assert project.job(body.format(variables), PRELUDE, **OWN_RANKS).facts(0) == {"child": is_warm}


JOINING = """
import torch.distributed as dist
dist.init_process_group("gloo")
tell(is_warm=IS_WARM)
dist.barrier()
dist.destroy_process_group()
"""
LIGHTNING = """
import lightning
fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
tell(is_warm=IS_WARM)
fabric.barrier()
"""


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (JOINING, {"launcher": "accelerate"}),
        (JOINING, {"command": "sh -c 'true && torchrun --nproc-per-node 2 job.py; exit $?'"}),
        pytest.param(LIGHTNING, {}, marks=pytest.mark.sweep),
    ],
    ids=["accelerate", "torchrun", "lightning"],
)
def test_the_ranks_that_launchers_start_are_warm(project, body, options):
    run = project.job(body, PRELUDE, **OWN_RANKS | options).assert_passed()
    assert [run.facts(rank) for rank in range(2)] == [{"is_warm": True}] * 2
