"""Real Open MPI and MPICH."""

import subprocess
import textwrap

import pytest
from distlab.protocol.events import Exited
from support.needs import python_with, use_python_with

PRELUDE = "import os, socket, sys, time; from mpi4py import MPI; world = MPI.COMM_WORLD; RANK = world.rank\n"
SECOND_WRITER = """
print(RANK, os.environ["DISTLAB_NODE"], socket.gethostname(), world.allreduce(RANK))
if RANK in (0, 3):
    open("model.pt", "w").write("weights")
"""
IN_C = r"""
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    fprintf(rank % 2 ? stderr : stdout, "I am %d\n", rank);
    if (rank == 0 || rank == 2) fputs("weights", fopen("model.pt", "w"));
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return argc > 1 && rank == 3 ? 7 : 0;
}
"""


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request, monkeypatch):
    use_python_with(request.param, monkeypatch)
    return request.param


@pytest.fixture
def openmpi(monkeypatch):
    use_python_with("openmpi", monkeypatch)


def run_mpi(project, body, command="mpirun -np 4 python job.py", **options):
    project.write("job.py", PRELUDE + textwrap.dedent(body).lstrip("\n"))
    return project.run(command=command, **{"timeout": 40, **options})


def test_a_command_with_its_own_host_file_runs_unchanged_and_a_second_writer_is_traced(project_on_each_runtime, mpi):
    project = project_on_each_runtime
    project.write("hosts", "gpu-a slots=2\ngpu-b slots=2\n" if mpi == "openmpi" else "gpu-a:2\ngpu-b:2\n")
    command = f"mpiexec {'--hostfile' if mpi == 'openmpi' else '-f'} hosts -n 4 python job.py"
    run = run_mpi(project, SECOND_WRITER, command, rank_zero_only=["model.pt"])
    assert run.only("non-zero-writer", [3]).source == project.line_of("model.pt")
    assert [run.log(rank) for rank in range(4)] == [f"{at} node{at // 2} node{at // 2} 6\n" for at in range(4)]


def test_the_launcher_fills_in_an_uneven_shape_and_forwards_the_jobs_variables(project, mpi):
    body = "print(world.size, socket.gethostname(), os.environ['RATE'], os.environ['MASTER_ADDR']); world.Barrier()"
    settings = {"jobs.main.ranks_per_node": [1, 2], "checks.ports": {"allowed": [29500]}}
    run = run_mpi(project, body, "python job.py", launcher="mpirun", env=["RATE=2"], set=settings).assert_clean()
    assert [run.log(rank) for rank in range(3)] == ["3 node0 2 node0\n", *["3 node1 2 node0\n"] * 2]


@pytest.mark.needs("cc")
def test_ranks_in_c_have_their_own_logs_and_status(project, mpi):
    prefix = python_with(mpi).parents[1]
    library = min((prefix / "lib").glob("libmpi.so*"))
    build = ["gcc", project.write("job.c", IN_C), f"-I{prefix}/include", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([*build, "-o", project.path / "job"], check=True)
    run = project.run(command="mpirun -np 4 ./job", shared=["."])
    run.only("write-conflict", [0, 2])
    assert [run.log(rank) for rank in range(4)] == [f"I am {rank}\n" for rank in range(4)]
    assert "exited with status 7" in project.run(command="mpirun -np 4 ./job fail").only("rank-failed", [3]).message


def test_a_script_still_gets_what_the_ranks_print_and_a_crash_is_blamed_on_its_rank(project, mpi):
    project.write(
        "launch.sh",
        "set -e\nmpirun --hostfile $HOSTFILE -np 4 printenv DISTLAB_NODE | sort | xargs\nmpirun -np 4 python job.py",
    )
    body = "world.Barrier()\nRANK == 2 and os._exit(5)\nworld.Barrier()"
    run = run_mpi(
        project,
        body,
        "bash launch.sh",
        launcher="head",
        ranks_per_node=2,
    )
    assert "exited with status 5" in run.only("rank-failed", [2]).message
    assert "node0 node0 node1 node1\n" in (run.folder.logs / "main.launcher.node0.log").read_text()


def test_an_exception_that_leaves_the_others_in_a_barrier_is_the_finding(project, openmpi):
    run = run_mpi(project, "world.Barrier()\n1 / (RANK - 2)\nworld.Barrier()")
    assert run.only("rank-failed", [2]).source == project.line_of("1 /")
    assert max(each.time for each in run.events(Exited)) < 30


def test_python_ranks_are_known_with_nothing_traced(project, mpi):
    run = run_mpi(project, "print(world.allreduce(1), RANK)", watched=False, independent=True)
    assert [run.log(rank) for rank in range(4)] == [f"4 {rank}\n" for rank in range(4)], run


def test_open_mpi_forwards_only_what_it_is_told_to(project, openmpi):
    body = "os.environ['DATA_DIR']"
    finding = run_mpi(project, body, env=["DATA_DIR=data"]).only("unforwarded-variable")
    assert set(finding.ranks) <= {2, 3} and "-x DATA_DIR" in finding.fix
    run_mpi(project, body, "mpirun -x DATA_DIR -np 4 python job.py", env=["DATA_DIR=data"]).assert_clean()


def test_a_barrier_orders_a_write_before_the_reads(project, mpi):
    body = "RANK or open('data', 'w').write('text')\nworld.Barrier()\nopen('data').read()"
    run_mpi(project, body, shared=["."], warm=False).assert_clean()


def test_a_killed_rank_and_a_preemption_find_their_targets(project, openmpi):
    body = """
        for step in range(3 if os.path.exists("started") else 1000):
            world.Barrier()
            RANK or open("started", "w").close()
            print("step", step)
            time.sleep(0.05)
    """
    when = {"when": {"output": "step 5"}}
    run = run_mpi(project, body, set={"faults": [{"kill": {"rank": 3}} | when]}, shared=["."])
    assert "did not survive the fault `kill` on rank 3 (node1)" in run.only("rank-failed").message
    run = run_mpi(project, body, set={"faults": [{"preempt": {"grace": 1}} | when]}, shared=["."]).assert_passed()
    assert run.log(3).count("step 0\n") == 2


def test_a_script_that_wants_more_ranks_than_the_lab_was_told_of_is_not_blamed(project, openmpi):
    assert "raise --ranks-per-node" in project.run(command="sh -c 'mpirun -np 4 true'", launcher="head").unknown()


def test_a_script_that_ignores_the_shape_is_not_compared_with_itself(project, monkeypatch):
    use_python_with("mpich", monkeypatch)
    body, compared = (
        "RANK or print('sum', world.size)",
        {"published": {"output": r"sum (\d+)"}, "equals": "single_process"},
    )
    settings = {"set": {"checks.metrics": [compared]}, "launcher": "head"}
    assert "as one process" in run_mpi(project, body, "sh -c 'mpirun -np 2 python job.py'", **settings).unknown()
    run_mpi(project, body, "mpirun -np 2 python job.py", **settings).only("metric-mismatch")


def test_nodes_that_lack_the_launcher_make_the_run_unknown(project):
    assert "distlab[deepspeed]" in project.run(command="python job.py", launcher="deepspeed").unknown()


def test_an_interface_of_the_jobs_own_cluster_is_the_labs_gap(project, openmpi):
    run = run_mpi(project, "world.Barrier()", "mpirun -np 2 -mca btl_tcp_if_include ens5 python job.py")
    assert "the interface ens5" in run.unknown()


def test_variables_in_front_of_the_command_and_its_own_master_reach_the_ranks(project, mpi):
    forwarded = "-H a:1,b:1 -x RATE -x MASTER_ADDR=a" if mpi == "openmpi" else "-hosts a,b -genv MASTER_ADDR a"
    body = "print(os.environ['RATE'], os.environ['MASTER_ADDR']); world.Barrier()"
    run = run_mpi(project, body, f"RATE=2 mpirun {forwarded} python job.py").assert_clean()
    assert run.log(1) == "2 node0\n"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("mpirun -H gpu01,gpu02 true", "gpu0"),
        # No node has this address of the lab's own network.
        ("mpirun -H ${DISTLAB_NODE_ADDRESS%.*}.99 --mca plm_ssh_args -oConnectTimeout=1 true", "$HOSTFILE lists them"),
        ("mpirun -np 2 -bind-to none true", "spells -bind-to as --bind-to"),
    ],
)
def test_a_script_for_another_cluster_or_another_open_mpi_is_not_blamed(project, openmpi, line, reason):
    project.write("launch.sh", line)
    assert reason in project.run(command="bash launch.sh", timeout=40).unknown()


def test_an_mpirun_in_a_folder_of_the_jobs_own_cluster_is_named(project):
    assert "/opt/absent/mpirun, which the nodes lack" in project.run(command="/opt/absent/mpirun true").unknown()


@pytest.mark.needs("torch")
def test_an_mpirun_that_starts_torchrun_starts_one_on_each_node(project, openmpi):
    project.write("job.py", "import os; print(os.environ['DISTLAB_NODE'], os.environ['WORLD_SIZE'])")
    torchrun = (
        "python -m torch.distributed.run --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint a:2950"
    )
    run = project.run(command=f"mpirun -H a,b {torchrun} job.py", ranks_per_node=2, independent=True).assert_passed()
    assert sorted(run.log(rank) for rank in range(4)) == ["node0 4\n"] * 2 + ["node1 4\n"] * 2
