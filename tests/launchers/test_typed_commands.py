"""The launcher and the shape that a typed command gets, and host files. No cluster starts."""

import pytest
from distlab.base.errors import ScenarioError
from distlab.compose.processes import plan_processes
from distlab.launchers.commands.own_hosts import with_lab_hosts
from distlab.launchers.commands.reading import read_command
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.variants import reshaped
from distlab.trials.space import Space
from distlab.trials.trial import Trial


@pytest.fixture
def load(tmp_path):
    def load(command, hosts=b"a slots=2\nb slots=2\nc slots=1\n", **options):
        (tmp_path / "hosts").write_bytes(hosts)
        return load_scenario(None, Overrides.from_options(command=command, **options), base=tmp_path)

    return load


def shape(scenario):
    return list(scenario.ranks_by_node("main").values())


@pytest.mark.parametrize(
    ("command", "launcher", "ranks"),
    [
        ("mpirun python a.py -np 9", "head", [1, 1]),
        ("/opt/mpi/bin/mpiexec -n 5 ./a", "head", [3, 2]),
        ("mpirun -np 1 ./a", "head", [1]),
        ("mpirun --mca btl self,tcp -x A --oversubscribe -np 6 -N 2 a", "head", [2, 2, 2]),
        ("mpirun --map-by ppr:3:node a", "head", [3, 3]),
        ("mpirun -H a:4,b:4 -np 5 a", "head", [4, 1]),
        ("mpiexec -hosts a,b,c -ppn 2 a", "head", [2, 2, 2]),
        ("mpirun --hostfile hosts a", "head", [2, 2, 1]),
        ("mpirun --hostfile hosts -np 3 a", "head", [2, 1]),
        ("mpirun --hostfile $HOSTFILE -np 4 a", "head", [2, 2]),
        ("mpirun -np 1 server : -np 3 worker", "head", [2, 2]),
        ("deepspeed --num_gpus=4 a.py --num_nodes 7", "head", [4, 4]),
        ("deepspeed -H hosts --num_nodes 2 a.py", "head", [2, 2]),
        ("deepspeed -H hosts --exclude a:0@c a.py", "head", [2, 1]),
        ("deepspeed --include localhost:0,1,2 a.py", "head", [3]),
        ("deepspeed --no_ssh --node_rank 0 -H hosts a.py", "deepspeed", [2, 2, 1]),
        ("pdsh -w node0,node1 hostname", "head", [1, 1]),
        ("accelerate launch --multi_gpu --num_machines 3 --num_processes 6 a.py", "accelerate", [2, 2, 2]),
        ("accelerate launch --num_processes 3 a.py", "accelerate", [3]),
        ("torchrun --standalone --nproc_per_node 4 a.py", "torchrun", [4]),
        ("python3.11 -m torch.distributed.run --nnodes 3 --nproc-per-node gpu -m a", "torchrun", [1, 1, 1]),
        ("accelerate test", "env", [1, 1]),
        ("python -u -m torch.distributed.launch --nproc_per_node 3 --use_env a.py", "torchrun", [3, 3]),
        ("A=1 B=2 uv run torchrun --nproc_per_node 3 a.py", "torchrun", [3, 3]),
        ("nohup /usr/bin/env A=1 mpirun -np 4 a", "head", [2, 2]),
        ("A=1 python a.py", "env", [1, 1]),
        ("uv run", "env", [1, 1]),
        ("mpirun -np 3 -N 1 torchrun --nproc-per-node 2 a.py", "head", [2, 2, 2]),
        ("A=1 srun -p gpu -N3 --ntasks-per-node=2 -u python a.py", "sbatch", [2, 2, 2]),
    ],
)
def test_a_command_chooses_its_launcher_and_its_shape(load, command, launcher, ranks):
    scenario = load(command, warm=True)
    assert (scenario.jobs["main"].launcher, shape(scenario)) == (launcher, ranks)


def test_what_the_user_says_wins(load):
    command = "mpirun --hostfile hosts -np 4 a"
    assert shape(load(command, nodes=3)) == [2, 2, 2]
    assert shape(load(command, ranks_per_node=1)) == [1, 1]
    chosen = load(command, hosts=b"?", launcher="per-node")
    assert (chosen.jobs["main"].launcher, shape(chosen)) == ("per-node", [1, 1])


def test_a_reshaped_scenario_keeps_its_shape_in_a_file(load, tmp_path):
    (tmp_path / "s.yaml").write_text(dump_scenario(reshaped(load("mpirun -H a:4,b:4,c:4 a"), [1, 1]), brief=True))
    assert shape(load_scenario(tmp_path / "s.yaml")) == [1, 1]


def test_only_hosts_counts_and_binding_are_taken_out_of_a_command():
    typed = "mpirun -np 64 --hostfile h -x A=1 --bind-to core --mca pml ob1 -wdir ./out python a.py -np 2 --hostfile x"
    typed = typed.replace("core", "core --rank-by core")
    fitted = "mpirun -n 4 -x A=1 --mca pml ob1 -wdir ./out python a.py -np 2 --hostfile x"
    assert read_command(typed.split()).fitted(4) == fitted.split()


@pytest.mark.parametrize(
    "hosts",
    [
        b"a slots=2\nb slots=3",
        b"\xef\xbb\xbfa slots=2\r\nb slots=3\r\n\r\n",
        "a slots=2\nb slots=3\n".encode("utf-16"),
        b"# our nodes\n\ta\tslots=2 # caf\xe9\n\n  b  slots = 3  max_slots=8\n#c slots=9\nd slots=0\n",
        b"me@10.0.0.1:2\ngpu-2.example.org:3 ifhn=eth0\n",
        b"a\na\nb\nb slots=2\n",
    ],
)
def test_host_files_as_people_save_them(load, hosts):
    assert shape(load("mpirun --hostfile hosts a", hosts)) == [2, 3]


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        (b"a slots=2\r\nb slots=two\r\n", "hosts:2: the slots of b must be a whole number"),
        (b"# nodes\n\na slot=2\n", "hosts:3: expected slots=N after a, not 'slot=2'"),
        (b"a 8\n", "hosts:1: expected slots=N"),
        (b"a\nb,c\n", "hosts:2: expected a host"),
        (b"a:-1\n", "hosts:1: the slots of a"),
        (b"# none\n", "hosts:1: this host file lists no host"),
    ],
)
@pytest.mark.parametrize("program", ["mpirun", "deepspeed"])
def test_a_host_file_that_cannot_be_read_is_refused_with_its_line(load, program, hosts, message):
    with pytest.raises(ScenarioError, match=message):
        load(f"{program} --hostfile hosts a.py", hosts)


def test_a_host_file_that_is_not_there(load):
    with pytest.raises(ScenarioError, match=r"/job/absent: there is no such host file; \$HOSTFILE"):
        load("deepspeed --hostfile /job/absent a.py")
    with pytest.raises(ScenarioError, match="there is no such host file"):
        load(f"mpirun --hostfile {'h' * 300} a")
    assert shape(load("deepspeed --hostfile /job/absent a.py", nodes=2, ranks_per_node=2)) == [2, 2]


@pytest.mark.parametrize(
    ("command", "launcher", "allowed"),
    [
        ("mpirun -np 4 a", "head", [True, True]),
        ("bash launch.sh", "head", [False, False]),
        ("python a.py", "accelerate", [True, False]),
    ],
)
def test_a_hunt_tries_only_shapes_that_the_launch_can_follow(load, command, launcher, allowed):
    space = Space(load(command, launcher=launcher))
    assert [space.allows(Trial(each, ())) for each in ((3, 3), (2, 1))] == allowed


def test_compose_exports_what_needs_no_ssh(load):
    for launcher, flag in (("deepspeed", "--node_rank 1"), ("accelerate", "--machine_rank 1")):
        (line,) = plan_processes(load("python a.py --fast", launcher=launcher), 0, "/root").lines["node1"]
        assert flag in line and line.endswith(" a.py --fast")
    for launcher in ("head", "mpirun"):
        with pytest.raises(ScenarioError, match="through ssh"):
            plan_processes(load("python a.py", launcher=launcher), 0, "/root")


@pytest.mark.parametrize(
    ("typed", "fitted"),
    [
        ("-x MASTER_ADDR=10.1.2.3 a", "-x MASTER_ADDR=node0 a"),
        ("-genv MASTER_ADDR head a", "-genv MASTER_ADDR node0 a"),
        ("a --url tcp://gpu:12 --log-host=worker", "a --url tcp://node0:12 --log-host=node1"),
        ("a --rdzv_endpoint gpu:29500", "a --rdzv_endpoint node0:29500"),
        ("-x MASTER_ADDR python a", None),
        ("-x MASTER_ADDR=localhost -x MASTER_ADDR=$HEAD -x MASTER_ADDR=node1 a", None),
        ("a --role worker --device gpu --url http://example.org", None),
    ],
)
def test_the_hosts_that_a_command_names_again_become_the_labs(typed, fitted):
    assert with_lab_hosts(typed.split(), ["gpu", "worker"], ["node0", "node1"]) == (fitted or typed).split()


@pytest.mark.parametrize(
    ("text", "launcher"),
    [
        ("\n# mine\n#SBATCH -N 2\nsrun python a.py", "sbatch"),
        ("#SBATCH -N 2\nA=1 torchrun \\\n a.py", "sbatch"),
        ("set -e\n/opt/mpi/bin/mpirun -np 2 a", "head"),
        ("deepspeed \\\n --hostfile $HOSTFILE a.py", "head"),
        ("cat >job <<END\n#SBATCH -N 2\nsrun a\nEND\nsbatch job", "head"),
        ("#SBATCH -N 2\npython a.py", "torchrun"),
        ("torchrun --node_rank $RANK a.py", "torchrun"),
        ("#SBATCH -N 2\nif false; then\n  srun a\nfi\n# mpirun a\necho mpirun a", "torchrun"),
    ],
)
@pytest.mark.parametrize("command", ["bash go.sh", "./go.sh 1"])
def test_a_script_that_launches_the_job_chooses_its_launcher(load, tmp_path, command, text, launcher):
    (tmp_path / "go.sh").write_text(f"#!/bin/bash\n{text}\n")
    assert load(command).jobs["main"].launcher == launcher
    assert load(command, launcher="per-node").jobs["main"].launcher == "per-node"


@pytest.mark.parametrize(
    ("text", "command", "ranks"),
    [
        ("torchrun --nproc_per_node=4 a.py", "bash go.sh", [4]),
        ("N=3\r\nOMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node $N a.py", "bash go.sh", [3]),
        ("torchrun --nnodes 3 \\\n --nproc_per_node ${GPUS:-8} a.py", "GPUS=2 bash go.sh", [2, 2, 2]),
        ("torchrun --nnodes=$NNODES --nproc_per_node=${NPROC_PER_NODE:-8} a.py", "bash go.sh", [1, 1]),
        ("torchrun --nnodes=${2:-3} --nproc_per_node=${1:-8} a.py", "bash go.sh 2", [2, 2, 2]),
        (
            "GPUS=$2\nNNODES=${NNODES:-1}\npython -m torch.distributed.launch --nnodes=$NNODES --nproc=$GPUS a",
            "bash go.sh config.py 2",
            [2, 2],
        ),
    ],
)
def test_a_script_that_runs_torchrun_gets_the_cluster_that_it_asks_for(load, tmp_path, text, command, ranks):
    (tmp_path / "go.sh").write_text(f"{text}\n")
    scenario = load(command)
    assert (scenario.jobs["main"].launcher, shape(scenario)) == ("per-node", ranks)
    assert shape(load(command, nodes=4, ranks_per_node=5)) == [5] * 4


@pytest.mark.parametrize(
    ("config", "flags", "ranks"),
    [
        ("num_machines: 3\nnum_processes: 6 # all\n", "", [2, 2, 2]),
        ('{"num_machines": 3, "num_processes": 7}', "", [2, 2, 2]),
        ("num_machines: 1\nnum_processes: 2\nnum_processes: 8\n", "", [4, 4]),
        ("num_machines: 1\nnum_processes: 2\n", "--num_machines 3", [2, 2, 2]),
        ("num_machines: 2\nnum_processes: 16\n", "--num_processes 4", [2, 2]),
        ("num_machines: 8\nnum_processes: 64\n", "--num_processes 4", [2, 2]),
        ("num_machines: 1\nnum_processes: -1\n", "", [1, 1]),
    ],
)
def test_accelerates_config_file_sizes_the_cluster(load, tmp_path, config, flags, ranks):
    (tmp_path / "c.yaml").write_text(config)
    assert shape(load(f"accelerate launch --config_file c.yaml {flags} a.py")) == ranks


@pytest.mark.parametrize(("config", "message"), [("a: 1\n  b: 2\n", ":2: not valid YAML"), ("", ":1: expected")])
def test_a_config_file_that_cannot_be_read_is_refused_with_its_line(load, tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(ScenarioError, match=f"c.yaml{message}"):
        load("accelerate launch --config_file c.yaml a.py")
