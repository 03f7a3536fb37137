"""Bugs planted in real `torch.distributed` jobs, and correct jobs that must raise no alarm."""

import pytest
from distlab.protocol.events import Collective

JOIN = 'dist.init_process_group("gloo")'
SPAWNING = """
import os, torch, torch.distributed as dist, torch.multiprocessing as mp

def main(local_rank):
    per_node = int(os.environ["NPROC_PER_NODE"])
    rank = {rank}
    print("before joining", local_rank)
    dist.init_process_group("gloo", rank=rank, world_size={world})
    if {saves}:
        torch.save(torch.ones(1), "model.pt")
    dist.barrier()

if __name__ == "__main__":
    mp.start_processes(main, nprocs=int(os.environ["NPROC_PER_NODE"]), start_method="{method}")
"""
SPAWNING_RIGHT = {
    "rank": 'int(os.environ["NODE_RANK"]) * per_node + local_rank',
    "world": 'int(os.environ["NNODES"]) * per_node',
    "saves": "rank == 0",
    "method": "fork",
}


@pytest.fixture
def project(warm_and_cold):
    return warm_and_cold


def spawning(project, **changes):
    project.write("job.py", SPAWNING.format(**SPAWNING_RIGHT | changes))
    options = {"launcher": "per-node", "ranks_per_node": 2, "rank_zero_only": ["*.pt"], "hang_after": 3}
    return project.run(command="python job.py", **options)


def test_torch_save_on_each_local_rank_zero(project):
    body = f'{JOIN}\nif {{}} == 0: torch.save(torch.ones(1), "model.pt")\ndist.barrier()'
    options = {"ranks_per_node": 2, "rank_zero_only": ["*.pt"]}
    finding = project.torch_job(body.format("LOCAL_RANK"), **options).only("non-zero-writer", [2])
    assert finding.source == project.line_of("torch.save")
    project.torch_job(body.format("RANK"), **options).assert_clean()


def test_ranks_made_by_mp_spawn_are_told_apart(project):
    run = spawning(project, saves="rank in (0, 3)", method="spawn")
    assert run.only("non-zero-writer", [3]).source == project.line_of("torch.save")
    assert "before joining 1" in run.log(3)
    spawning(project).assert_clean()


def test_each_node_forms_a_world_of_its_own(project):
    project.write("job.py", "")
    run = project.torch_job(
        'dist.init_process_group("gloo", "tcp://localhost:7000", rank=LOCAL_RANK, world_size=2)', ranks_per_node=2
    )
    run.only("world-mismatch", [0, 1, 2, 3])


ON_ONE_MACHINE = """
    import os, torch.distributed as dist, torch.multiprocessing as mp
    def work(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12345")
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
    if __name__ == "__main__":
        mp.spawn(work, nprocs=2)
"""


@pytest.mark.parametrize("launcher", ["torchrun", "per-node"])
def test_a_script_for_one_machine_is_told_the_flags_that_run_it(project, launcher):
    project.write("job.py", ON_ONE_MACHINE)
    run = project.run(command="python job.py", launcher=launcher, hang_after=2)
    flags = "--launcher per-node " * (launcher == "torchrun") + "--nodes 1 --ranks-per-node 2"
    assert run.result.findings and all(f"pass {flags}." in each.fix for each in run.result.findings), repr(run)
    if launcher == "torchrun":
        assert "localhost:12345 on node1" in run.result.findings[-1].message
        alone = project.run(command="python job.py", launcher=launcher, nodes=1, hang_after=2)
        assert all("--launcher per-node" in each.fix for each in alone.result.findings) and alone.kinds, repr(alone)
    else:
        project.run(command="python job.py", launcher=launcher, nodes=1, ranks_per_node=2).assert_passed()


def test_what_torch_load_refuses_is_named(project):
    body = "import fractions\ntorch.save(fractions.Fraction(1, 3), 'a.pt')\ntorch.load('a.pt')"
    finding = project.torch_job(body, nodes=1).only("rank-failed")
    assert "fractions.Fraction" in finding.message and "weights_only=False" in finding.fix


def test_a_script_that_refuses_the_old_launchers_flag(project):
    project.write(
        "job.py", "import argparse; p = argparse.ArgumentParser(); p.add_argument('--local_rank'); p.parse_args()"
    )
    finding = project.run(command="python -m torch.distributed.launch --nproc_per_node=1 job.py").only("rank-failed")
    assert "use torchrun" in finding.fix


def test_a_load_onto_accelerates_cpu_is_not_the_jobs_fault(project):
    body = "torch.save(torch.ones(1), 'a.pt'); torch.load('a.pt', map_location={})"
    project.write(
        "job.py", "import accelerate, torch\ndevice = accelerate.Accelerator().device\n" + body.format("device")
    )
    run = project.run(command="accelerate launch --num_processes 2 job.py")
    assert "--gpus simulated" in run.unknown() and "cpu:0" in run.unknown()
    project.torch_job(f"{JOIN}\ntorch.cuda.is_available()\n" + body.format("'cpu:0'")).only("rank-failed")


def test_two_processes_join_as_one_rank(project):
    assert "world-mismatch" in spawning(project, rank="local_rank").kinds


def test_ranks_wait_at_different_ports(project):
    body = f'if RANK == 2: os.environ["MASTER_PORT"] = "29501"\n{JOIN}'
    project.torch_job(body, nodes=3, hang_after=2).only("rendezvous-mismatch", [2])


def test_the_master_port_is_taken(project):
    finding = project.torch_job(JOIN, condition=["busy-ports"], hang_after=2).only("port-in-use", [0])
    assert finding.port == 29500


def test_gloo_advertises_a_loopback_hostname(project):
    body = f"{JOIN}\ndist.barrier()"
    project.torch_job(body, condition=["loopback-hostname"], hang_after=2).only("loopback-only")
    project.torch_job(body, condition=["loopback-hostname"], env=["GLOO_SOCKET_IFNAME=eth0"]).assert_clean()


def test_a_firewall_that_admits_only_the_master_port(project):
    run = project.torch_job(f"{JOIN}\ndist.barrier()", condition=["firewall"], hang_after=3)
    assert "firewall" in run.only("unreachable").message


def test_a_rank_with_fewer_batches_leaves_early(project):
    run = project.torch_job(f"""
        {JOIN}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for _ in range(2 if RANK == 1 else 3):
            model(torch.ones(2)).backward()
    """)
    evidence = " ".join(run.only("left-early", [1]).evidence)
    assert "all_reduce" in evidence and project.line_of("backward") in evidence and "rank 1 never got there" in evidence


def test_tensors_of_different_shapes_are_quoted_with_their_lines(project):
    run = project.torch_job(
        f"""
        {JOIN}
        if RANK == 2:
            dist.all_reduce(torch.ones(300))
        else:
            dist.all_reduce(torch.ones(9))
        """,
        nodes=3,
        hang_after=3,
    )
    evidence = " ".join(run.only(run.kinds[0], [2]).evidence)
    assert f"rank 2 called all_reduce(float[300]) at {project.line_of('300')}" in evidence
    assert f"ranks 0, 1 called all_reduce(float[9]) at {project.line_of('ones(9)')}" in evidence


def test_data_loader_workers_and_a_sharded_checkpoint_raise_no_finding(project):
    project.torch_job(
        f"""
        import torch.distributed.checkpoint as checkpoint
        {JOIN}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for batch in torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=4, num_workers=2):
            model(batch).sum().backward()
        for _ in range(2):
            checkpoint.save(model.state_dict(), checkpoint_id="out/sharded")
        checkpoint.load(model.state_dict(), checkpoint_id="out/sharded")
        """,
        ranks_per_node=2,
        shared=["out"],
        set={"checks.ports.allowed": [29500]},
    ).assert_clean()


def test_a_job_that_ends_right_after_a_collective_is_not_blamed_for_gloos_abort(project):
    for _ in range(4):
        project.torch_job(f"{JOIN}\ndist.all_reduce(torch.ones(1000))", ranks_per_node=2).assert_clean()


@pytest.mark.parametrize("warm_and_cold", ["cold"], indirect=True)
def test_reading_a_ranks_collectives_imports_nothing_into_it(project):
    run = project.torch_job(
        f"""
        import atexit
        atexit.register(lambda: tell(new=sorted(name for name in set(sys.modules) - before if "torch" in name)))
        {JOIN}
        dist.all_reduce(torch.ones(1))
        before = set(sys.modules)
        """
    )
    assert run.assert_clean().facts(0) == {"new": []} and run.events(Collective)


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("if len(data) < 2: raise ValueError('need at least 2 samples per GPU')", "fail"),
        ("if len(data) < 2: raise ValueError('this needs a GPU')", "fail"),
        ("if len(data) < 2: sys.exit('this needs a GPU')", "fail"),
        ("if not has_gpu: raise ValueError('braucht eine Grafikkarte')", "unknown"),
        ("if not has_gpu: sys.exit('braucht eine Grafikkarte')", "unknown"),
        ("def die(text): sys.exit(text)\nif not has_gpu: die('this needs a GPU')", "unknown"),
    ],
)
def test_a_failure_is_for_want_of_a_gpu_by_what_decided_it_and_not_by_its_words(project, body, verdict):
    run = project.torch_job(f"has_gpu, data = torch.cuda.is_available(), [1]\n{body}", gpus="none")
    assert (run.verdict, run.result.check("run").reason_codes) == (verdict, ["no-gpu"] * (verdict == "unknown")), repr(
        run
    )


def test_a_lost_peer_that_was_swallowed_is_blamed_on_the_rank_that_left(project):
    run = project.torch_job(f"""
        {JOIN}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for _ in range(4 - RANK):
            try:
                model(torch.ones(2)).backward()
            except RuntimeError:
                print("out of memory; skipping the batch")
    """)
    assert project.line_of("backward") in run.only("left-early", [1]).consequences[0]


def test_a_timeout_that_the_job_plans_for_and_a_later_group_of_one_are_no_finding(project):
    project.torch_job(f"""
        from datetime import timedelta
        {JOIN}
        spare = dist.new_group([0, 1])
        try:
            RANK or dist.irecv(torch.ones(1), 1, group=spare).wait(timedelta(seconds=0.1))
        except RuntimeError:
            print("no news")
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """).assert_clean()


@pytest.mark.sweep
def test_the_rank_that_never_came_is_blamed_for_the_groups_timeout(project):
    body = f"""
        from datetime import timedelta
        {JOIN}
        pair = dist.new_group([1, 2], timeout=timedelta(seconds=10))
        if RANK == 1:
            dist.barrier(pair, async_op=True).wait(timedelta(seconds=0.1))
        time.sleep(600)
    """
    finding = project.torch_job(body, nodes=3, hang_after=2).only("rank-failed", [2])
    assert finding.source == project.line_of("dist.barrier") and "longer timeout" in finding.fix


def test_a_sharded_load_fails_on_every_rank_and_one_lacked_the_file(project):
    run = project.torch_job(f"""
        import torch.distributed.checkpoint as checkpoint
        {JOIN}
        state = {{"weight": torch.ones(4)}}
        checkpoint.save(state, checkpoint_id="out/sharded")
        checkpoint.load(state, checkpoint_id="out/sharded")
    """)
    assert run.only("missing-on-node", [1]).path == "out/sharded/.metadata"


def test_an_abort_by_nccls_watchdog_is_blamed_on_the_rank_that_did_not_come(project):
    body = """
        dist.init_process_group("gloo")
        RANK and time.sleep(100)
        dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(6)
        print("  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)", file=sys.stderr)
        for number in range(12):
            print(f"frame #{number}: <unknown function> + 0xecdb4 (0x7f77a68ecdb4 in libc10.so)", file=sys.stderr)
        os.abort()
    """
    assert "kept rank 0 waiting" in project.torch_job(body, hang_after=4).only("rank-failed", [1]).message


def test_a_crash_in_ranks_that_a_library_spawned_is_given_at_the_call_that_spawned_them(project):
    library = """
        import torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, port, divisor):
            dist.init_process_group("gloo", f"tcp://localhost:{port}", rank=rank, world_size=2)
            rank or 1 / divisor
            dist.barrier()
            dist.destroy_process_group()

        def launch(*args):
            mp.start_processes(work, args, nprocs=2, start_method="fork")
    """
    project.write("site-packages/trainer.py", library)
    body = """
        import sys
        sys.path.append("site-packages")
        import trainer
        trainer.launch(29600, 1)
        trainer.launch(29601, 0)  # fails
    """
    run = project.job(body, prelude="", launcher="per-node", nodes=1, ranks_per_node=2)
    assert run.only("rank-failed", [0]).source == project.line_of("# fails")
    assert "restart" not in {note.kind for note in run.result.notes}
