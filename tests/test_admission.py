import contextlib
import json
import queue
import subprocess
import sys
import threading

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import LabError, ScenarioError
from distlab.history.result import Result
from distlab.lab import admission, capacity
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner
from distlab.lab.single_run import SingleRun
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides

PATIENCE_S = 60
GIB = 2**30


def admit(scenario, on_wait=None):
    return admission.admit(scenario, Caller.now(), None, on_wait)


def require_room(scenario, runtime=None):
    admission.require_room(scenario, Caller.now(), runtime)


def shaped(nodes, **options):
    return load_scenario(None, Overrides.from_options(nodes=nodes, **{"command": "python train.py", **options}))


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Writes the kernel's files for a made-up machine, which starts with no limits of its own."""
    for name in ("DISTLAB_MAX_RANKS", "DISTLAB_MEMORY_GB", "DISTLAB_RUNTIME", "DOCKER_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DISTLAB_QUEUE", str(tmp_path / "queue"))
    monkeypatch.setattr(capacity, "PROC", tmp_path / "proc")
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path / "cgroup")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


class Applicant:
    """A run in a thread of its own, which stays admitted until it is told to leave."""

    def __init__(self, scenario):
        self._news, self._leave = queue.Queue(), threading.Event()
        self._thread = threading.Thread(target=self._apply, args=[scenario], daemon=True)
        self._thread.start()
        self.first_news = self._news.get(timeout=PATIENCE_S)

    def _apply(self, scenario):
        with admit(scenario, self._news.put):
            self._news.put("admitted")
            self._leave.wait()

    def wait_until_admitted(self):
        while self._news.get(timeout=PATIENCE_S) != "admitted":
            pass

    def leave(self):
        self._leave.set()
        self._thread.join(PATIENCE_S)


def test_runs_wait_for_cores_and_no_one_overtakes(monkeypatch):
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "4")
    first, second, large, small = (Applicant(shaped(nodes, launcher="env")) for nodes in (2, 1, 4, 1))
    assert first.first_news == second.first_news == "admitted"
    assert large.first_news.startswith("waiting for cores, behind 2 runs")
    assert small.first_news.startswith("waiting for cores, behind 3 runs")
    first.leave()
    second.leave()
    large.wait_until_admitted()
    large.leave()
    small.wait_until_admitted()
    small.leave()


def test_runs_wait_for_memory(monkeypatch):
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "100")
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "3")
    first, second = Applicant(shaped(2)), Applicant(shaped(2))
    assert (first.first_news, second.first_news.partition(",")[0]) == ("admitted", "waiting for memory")
    first.leave()
    second.wait_until_admitted()
    second.leave()


def test_a_run_beyond_the_cores_gets_the_machine_and_one_inside_it_does_not_wait(monkeypatch):
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "1")
    with admit(shaped(2), pytest.fail), admit(shaped(2), pytest.fail):
        other = Applicant(shaped(1))
    assert other.first_news.startswith("waiting")
    other.leave()


def test_a_run_that_will_be_refused_does_not_wait_first(monkeypatch):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "2")
    first, hopeless = Applicant(shaped(1)), Applicant(shaped(500))
    assert hopeless.first_news == "admitted"
    first.leave()
    hopeless.leave()


@contextlib.contextmanager
def admitted_process():
    program = """if True:
        import sys
        from distlab.base.caller import Caller
        from distlab.lab.admission import admit
        from distlab.scenario.loading.loader import load_scenario

        with admit(load_scenario({"jobs": {"main": {"command": "true"}}}), Caller.now(), None, print):
            print("admitted")
            sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"admitted\n"
            yield process
        finally:
            process.kill()


def test_a_killed_process_loses_its_place(monkeypatch):
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "2")
    with admitted_process() as process:
        waiting = Applicant(shaped(2))
        assert f"(pid {process.pid})" in waiting.first_news
    waiting.wait_until_admitted()
    waiting.leave()


def test_a_child_does_not_wait_for_the_parent_that_waits_for_it(monkeypatch):
    monkeypatch.setenv("DISTLAB_MAX_RANKS", "2")
    with admit(shaped(2)), admitted_process() as child:
        assert child.poll() is None


def test_a_queue_that_cannot_be_made_stops_no_run(tmp_path):
    (tmp_path / "queue").write_text("a file")
    news = []
    with admit(shaped(1), news.append):
        assert "set DISTLAB_QUEUE" in news[0]


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"proc/self/cgroup": "0::/a/b", "cgroup/a/b/memory.max": "max", "cgroup/a/memory.max": GIB}, "a/memory.max"),
        ({"proc/self/cgroup": "4:memory:/a", "cgroup/memory/a/memory.limit_in_bytes": GIB}, "memory.limit_in_bytes"),
    ],
)
def test_a_cgroups_memory_refuses_a_cluster_unless_docker_runs_it(machine, files, limit):
    machine(files)
    with pytest.raises(LabError, match=rf"6 ranks on 6 nodes needs at least .*{limit} is 1.0 GiB.*--warm.*MemoryMax"):
        require_room(shaped(6))
    require_room(shaped(6, warm=True))
    require_room(shaped(6), "docker")


def test_the_machines_memory_refuses_the_largest_cell_unless_the_engine_is_elsewhere(monkeypatch):
    options = {"ranks_per_node": 16, "matrix": {"cluster.nodes": [1, 1000]}}
    with pytest.raises(LabError, match=r"on 1,000 nodes .* this machine's memory is .* add memory or swap"):
        require_room(shaped(None, **options))
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1:1")
    require_room(shaped(None, image="trainer", **options))


def test_each_container_needs_a_warm_interpreter_of_its_own(monkeypatch):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "4")
    require_room(shaped(64, warm=True), "namespaces")
    with pytest.raises(LabError, match=r"DISTLAB_MEMORY_GB is 4\.0 GiB"):
        require_room(shaped(64, warm=True), "docker")


def test_many_small_programs_are_let_through(monkeypatch):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", "2")
    require_room(shaped(256, launcher="env", command="true"))


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"proc/self/cgroup": "0::/a", "cgroup/a/pids.max": 100}, "pids.max is 100.*--pids-limit"),
        ({"proc/sys/kernel/pid_max": 100}, "kernel.pid_max is 100.*sysctl -w kernel.pid_max="),
        ({"proc/sys/kernel/threads-max": 100}, "kernel.threads-max is 100"),
    ],
)
def test_a_limit_on_tasks_refuses_a_cluster(machine, files, advice):
    machine(files)
    require_room(shaped(50, launcher="env"))
    with pytest.raises(LabError, match=f"at least 102 processes and threads, and .*{advice}"):
        require_room(shaped(51, launcher="env"))


def test_no_runtime_has_more_nodes_than_a_bridge_has_ports():
    with pytest.raises(LabError, match="1023 ports"):
        require_room(shaped(1024, launcher="env", command="true"), "docker")


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "cgroup/cpu.max": "50000 100000"},
        {"proc/self/cgroup": "2:cpu,cpuacct:/", "cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000}
        | {"cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000},
    ],
)
def test_a_quota_counts_as_fewer_cores(machine, files):
    assert capacity.rank_limit(Caller.now()) >= 2
    machine(files)
    assert capacity.rank_limit(Caller.now()) == 1


def test_a_server_counts_beside_the_jobs_that_follow_it():
    jobs = {
        "server": {"command": "serve", "background": True, "nodes": ["node0"]},
        "train": {"command": "train", "after": "server", "ranks_per_node": 2},
        "test": {"command": "test", "after": "train"},
    }
    assert capacity.ranks_at_once(load_scenario({"jobs": jobs})) == 5


@pytest.mark.parametrize("text", ["lots", "0", "-1", "nan"])
def test_a_bad_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("DISTLAB_MEMORY_GB", text)
    with pytest.raises(ScenarioError, match="DISTLAB_MEMORY_GB must be a number above 0"):
        require_room(shaped(1))


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("runtime", ["docker", "namespaces"])
def test_runs_side_by_side_plan_memory_for_the_runtime_that_was_chosen(tmp_path, monkeypatch, runtime, repeat):
    scenario, tickets = shaped(8, warm=True), []

    def read_ticket(run, cell):
        tickets.extend(json.loads(ticket.read_text()) for ticket in (tmp_path / "queue").glob("*.ticket"))
        return Result(verdict="pass")

    monkeypatch.setattr(SingleRun, "to_result", read_ticket)
    Runner().run(scenario, RunOptions(runtime=runtime, out=tmp_path / "run", repeat=repeat, at_once=1))
    planned = {name: capacity.cluster_bytes(scenario, Caller.now(), name) for name in ("docker", "namespaces")}
    assert planned["docker"] > planned["namespaces"]
    assert [ticket["memory_bytes"] for ticket in tickets] == [planned[runtime]] * repeat
