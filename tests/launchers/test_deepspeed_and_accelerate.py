"""The real launchers of DeepSpeed and Accelerate, and torchrun as a typed command."""

import pytest
from support.jobs import PEERS, PLAIN
from support.needs import use_python_with

ZERO = """
import argparse, os, deepspeed, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.parse_args()
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
rank = torch.distributed.get_rank()
engine.backward(engine(torch.full((2, 4), float(rank)).to(engine.device)).sum())
engine.step()
print("rank", rank, "of", torch.distributed.get_world_size(), os.environ.get("RATE"))
if rank in (0, 3):
    torch.save(model.state_dict(), "model.pt")
"""
ACCELERATED = """
import accelerate, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
accelerator.backward(model(torch.full((2, 4), float(accelerator.process_index)).to(accelerator.device)).sum())
optimizer.step()
print("rank", accelerator.process_index, "of", accelerator.num_processes)
if accelerator.is_local_main_process:
    torch.save(model.state_dict(), "model.pt")
accelerator.end_training()
"""
GUARDED = {"rank_zero_only": ["model.pt"], "timeout": 600}


@pytest.fixture
def deepspeed(monkeypatch):
    use_python_with("deepspeed", monkeypatch)


@pytest.mark.needs("pdsh")
def test_deepspeed_runs_unchanged_over_pdsh_and_a_second_writer_is_traced(project, deepspeed):
    project.write("job.py", ZERO)
    project.write("hostfile", "worker-1 slots=2\nworker-2 slots=2\n")
    run = project.run(command="deepspeed --hostfile=hostfile job.py", env=["RATE=2"], **GUARDED)
    assert run.only("non-zero-writer", [3]).source == project.line_of("model.pt")
    assert all(f"rank {rank} of 4 None\n" in run.log(rank) for rank in range(4))
    (note,) = (each for each in run.result.notes if each.kind == "unforwarded-variable")
    assert note.ranks == [0, 1, 2, 3] and "put RATE=... in the file .deepspeed_env" in note.message


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"gpus": "simulated"}, {"warm": True}], ids=["simulated", "warm"])
def test_the_launcher_deepspeed_gives_every_rank_the_jobs_variables(project_on_each_runtime, deepspeed, options):
    project_on_each_runtime.write("job.py", ZERO)
    shape = {"launcher": "deepspeed", "ranks_per_node": 2, "env": ["RATE=2"]}
    run = project_on_each_runtime.run(command="python job.py", **shape, **options, **GUARDED)
    run.only("non-zero-writer", [3])
    assert all(f"rank {rank} of 4 2\n" in run.log(rank) for rank in range(4))


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.sweep)])
def test_zero_takes_one_step_for_all_groups_of_parameters(project, deepspeed, stage):
    body = f"""
        import deepspeed, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW([{{"params": [model.weight]}}, {{"params": [model.bias], "weight_decay": 0}}])
        config = {{"train_micro_batch_size_per_gpu": 2, "zero_optimization": {{"stage": {stage}}}}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        torch.manual_seed(1 + torch.distributed.get_rank())
        for step in range(1, 100):
            print("step", step, flush=True)
            engine.backward(engine(torch.randn(2, 4).to(engine.device)).square().sum())
            engine.step()
    """
    project.write("job.py", body)
    run = project.run(command="python job.py", launcher="env", gpus="simulated", until_step=4, timeout=300)
    run.assert_clean()
    assert all("step 4\n" in run.log(rank) and "step 5" not in run.log(rank) for rank in range(2))


@pytest.mark.sweep
def test_a_deadlock_under_deepspeed_is_a_hang(project, deepspeed):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier() if dist.get_rank() else dist.recv(torch.ones(1), 1)
    """
    project.write("job.py", body)
    project.run(command="deepspeed --num_gpus 1 job.py", hang_after=2, timeout=300).only("hang")


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"command": "accelerate launch --num_processes 4 job.py", "warm": True}, id="typed"),
        pytest.param(
            {"command": "python job.py", "launcher": "accelerate", "ranks_per_node": 2, "gpus": "simulated"},
            marks=pytest.mark.sweep,
            id="simulated",
        ),
        pytest.param(
            {"command": "accelerate launch --config_file c.yaml job.py", "nodes": 2, "ranks_per_node": 2},
            marks=pytest.mark.sweep,
            id="configured",
        ),
    ],
)
def test_accelerate_runs_unchanged_and_a_second_writer_is_traced(project, options):
    project.write("job.py", ACCELERATED)
    config = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_machines: 8\nnum_processes: 64\n"
    project.write("c.yaml", config + "main_process_ip: head.invalid\nmain_process_port: 1\ngpu_ids: 0,1,2,3,4,5,6,7\n")
    run = project.run(**options, **GUARDED)
    assert run.only("non-zero-writer", [2]).source == project.line_of("model.pt")
    assert all(f"rank {rank} of 4\n" in run.log(rank) for rank in range(4))


@pytest.mark.needs("torch")
def test_a_typed_torchrun_runs_on_the_labs_nodes(project):
    project.write("peers.py", PEERS)
    project.write("job.py", PLAIN + "barrier(); tell(world=WORLD, node=NODE, words=sys.argv[1:])")
    command = "torchrun --nnodes=2 --nproc_per_node 2 --node_rank 0 --master_addr head.invalid job.py --nnodes 5"
    run = project.run(command=command, warm=True).assert_clean()
    assert run.facts(3) == {"world": 4, "node": "node1", "words": ["--nnodes", "5"]}


@pytest.mark.needs("torch")
def test_torchruns_forerunner_passes_the_local_rank_and_the_variables_in_front_of_it(project):
    project.write("peers.py", PEERS)
    project.write("job.py", PLAIN + "barrier(); tell(rate=os.environ['RATE'], words=sys.argv[1:])")
    command = "RATE=2 python -u -m torch.distributed.launch --nproc_per_node 2 job.py --fast"
    run = project.run(command=command, warm=True).assert_clean()
    assert run.facts(3) == {"rate": "2", "words": ["--local-rank=1", "--fast"]}


@pytest.mark.needs("torch")
def test_a_script_that_runs_torchrun_runs_once_on_each_node(project):
    project.write("peers.py", PEERS)
    project.write("job.py", PLAIN + "barrier(); tell(world=WORLD, node=NODE)")
    flags = "--nnodes ${NNODES:-1} --node_rank ${NODE_RANK:-0} --master_addr $MASTER_ADDR --nproc_per_node $1"
    project.write("train.sh", f"torchrun {flags} job.py")
    assert project.run(command="bash train.sh 2").assert_passed().facts(3) == {"world": 4, "node": "node1"}


def test_deepspeed_compiles_nothing_under_a_launcher_that_is_not_its_own(project, deepspeed):
    project.write("job.py", "from deepspeed.comm.torch import build_shm_op; assert build_shm_op() is None")
    project.run(command="python job.py", launcher="slurm", nodes=1, timeout=60).assert_passed()


@pytest.mark.needs("pdsh")
def test_a_script_with_the_host_file_of_its_own_cluster_is_not_blamed(project, deepspeed):
    project.write("hosts", "gpu01 slots=1\ngpu02 slots=1\n")
    project.write("launch.sh", "deepspeed --hostfile hosts job.py")
    assert "calls ssh for gpu01" in project.run(command="bash launch.sh", timeout=120).unknown()
