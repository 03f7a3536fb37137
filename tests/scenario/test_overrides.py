import pytest
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.matrix import cells
from distlab.scenario.model.conditions import BusyPorts, LateNode, NoDns, PortThief, SlowDisk

JOBS = {"db": {"command": "db", "background": True}, "a": {"command": "a"}, "b.2": {"command": "b"}}


def load(document=None, **options):
    return load_scenario({"jobs": JOBS, **(document or {})}, Overrides.from_options(**options))


def test_options_alone_make_a_one_job_scenario(tmp_path):
    options = {"nodes": 3, "ranks_per_node": 2, "warm": True, "until": "done", "gpus": "1", "timeout": "2m"}
    overrides = Overrides.from_options(command=("python", "a b.py"), launcher=None, shared=[], **options)
    scenario = load_scenario(None, overrides, base=tmp_path)
    assert scenario.project == str(tmp_path.resolve())
    assert (scenario.jobs["main"].argv, scenario.jobs["main"].launcher) == (["python", "a b.py"], "env")
    assert scenario.ranks_by_node("main") == {"node0": 2, "node1": 2, "node2": 2}
    assert (scenario.until.output, scenario.cluster.gpus, scenario.timeout) == ("done", 1, 120)
    with pytest.raises(ScenarioError, match="nothing to run"):
        load_scenario(None, Overrides.from_options(command=[]))


def test_job_options_reach_the_foreground_and_a_command_the_first_job():
    jobs = load(env=["A=1=2", "x.y=", "TOKEN"], command="c", set=["jobs.b.2.ranks_per_node=[1, 3]"]).jobs
    assert [job.env for job in jobs.values()] == [{}, *[{"A": "1=2", "x.y": ""}] * 2]
    assert [job.pass_env for job in jobs.values()] == [[], ["TOKEN"], ["TOKEN"]]
    assert [job.command for job in jobs.values()] == ["db", "c", "b"]
    assert jobs["b.2"].ranks_per_node == [1, 3]


def test_repeatable_options_add_to_the_file():
    scenario = load(
        {"cluster": {"shared": "data", "conditions": ["no-dns"]}},
        shared="out",
        condition=["port-thief", "slow-disk: {rank: 1}", "busy-ports=80,81", "late-node=seconds=2m"],
        accept=["hang", "write-conflict:a:*", "port-leak:80", {"kind": "timeout"}],
    )
    assert scenario.cluster.shared == ["data", "out"]
    conditions = [NoDns(), PortThief(), SlowDisk(rank=1), BusyPorts(ports=[80, 81]), LateNode(seconds=120)]
    assert scenario.cluster.conditions == conditions
    assert [(a.path, a.port) for a in scenario.accept] == [
        (None, None),
        ("a:*", None),
        (None, 80),
        (None, None),
    ]


def test_set_reads_values_as_a_file_would():
    settings = ["jobs.a.env.LR=1e-5", "cluster.conditions.0.slow-disk.rank=1", "matrix.cluster.nodes=[2, 3]"]
    scenario = load({"cluster": {"conditions": ["slow-disk"]}}, set=settings)
    assert scenario.jobs["a"].env == {"LR": "1e-5"}
    assert scenario.cluster.conditions == [SlowDisk(rank=1)]
    assert scenario.matrix == {"cluster.nodes": [2, 3]}


def test_an_image_replaces_a_build():
    cluster = load({"cluster": {"build": "."}}, image="python").cluster
    assert (cluster.image, cluster.build) == ("python", None)


def test_an_override_holds_in_every_cell():
    matrix = {
        "cluster.nodes": [2, 4],
        "jobs.a.launcher": ["env", "slurm"],
        "cluster.conditions": [None, ["no-dns"]],
    }
    scenario = load({"matrix": matrix}, nodes=3, launcher="torchrun", condition="port-thief")
    assert list(scenario.matrix) == ["cluster.conditions"]
    assert [cell.scenario.cluster.conditions for cell in cells(scenario)] == [
        [PortThief()],
        [NoDns(), PortThief()],
    ]


def test_a_loaded_scenario_takes_further_overrides():
    assert load_scenario(load(), Overrides.from_options(warm=True)).jobs["a"].launcher == "env"
    assert load_scenario(load(launcher="torchrun"), Overrides({"warm": True})).jobs["a"].launcher == "torchrun"
    restarting = load(set=["jobs.a.options.max_restarts=1"])
    assert load_scenario(restarting, Overrides({"warm": True})).jobs["a"].launcher == "torchrun"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"node": 2}, "unknown option 'node'; did you mean 'nodes'"),
        ({"nodes": 0}, "^--nodes: "),
        ({"launcher": "slurn"}, "^--launcher: .*did you mean 'slurm'"),
        ({"condition": ["no-dns", "natt"]}, "^--condition: .*did you mean 'nat'"),
        ({"condition": "nat=[node0"}, "^--condition: .*not valid YAML"),
        ({"accept": "hung"}, "^--accept: .*did you mean 'hang'"),
        ({"accept": "write-conflict:"}, "^--accept: no pattern follows"),
        ({"accept": "port-leak: "}, "^--accept: no pattern follows"),
        ({"rank_zero_only": " "}, "^--rank-zero-only: .*cannot be empty"),
        ({"until": ""}, "^--until: .*cannot be empty"),
        ({"until": " "}, "^--until: .*cannot be empty"),
        ({"until": "("}, "^--until: .*not a regular expression"),
        ({"shared": "/proc"}, "^--shared: "),
        ({"env": "=1"}, "^--env: .*name is missing"),
        ({"set": "timeout"}, "^--set: expected KEY=VALUE"),
        ({"set": "cluster.node=1"}, "^--set cluster.node: .*did you mean 'nodes'"),
        ({"set": "clustr.nodes=1"}, "^--set clustr.nodes: .*did you mean 'cluster'"),
        ({"set": "jobs.c.launcher=env"}, "^--set jobs.c.launcher: unknown job 'c'"),
        ({"set": "jobs.a.command.x=1"}, "has no key 'x'"),
        ({"set": "faults.0.for=1"}, "^--set faults.0.for: .*has no item 0"),
        ({"timeout": object()}, "^--timeout: .*is not text"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ScenarioError, match=message):
        load(**options)
