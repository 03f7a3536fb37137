"""Libraries that write and read one another's files across nodes, on NFS."""

import pytest
from distlab.protocol.events import StaleAnswer

pytestmark = pytest.mark.needs("fuse", "torch")


def test_checkpoints_mappings_and_databases_work(project):
    body = """
        import sqlite3
        import numpy as np
        import torch.distributed.checkpoint as dcp
        from filelock import FileLock, SoftFileLock
        from safetensors import safe_open
        from safetensors.torch import save_file
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        dist.init_process_group("gloo")
        weights = torch.arange(1 << 20, dtype=torch.float32)
        if RANK == 0:
            torch.save(weights, "out/model.tmp"), os.replace("out/model.tmp", "out/model.pt")
            save_file({"weights": weights}, "out/model.safetensors")
            np.lib.format.open_memmap("out/parts.npy", "w+", "float32", (WORLD, 4096)).flush()
            sqlite3.connect("out/runs.db", isolation_level=None).execute("create table runs (rank)").connection.close()
        dist.barrier()
        assert torch.load("out/model.pt").equal(weights) and torch.load("out/model.pt", mmap=True).equal(weights)
        with safe_open("out/model.safetensors", "pt") as file:
            assert file.get_tensor("weights").equal(weights)

        mesh = init_device_mesh("cpu", (WORLD,))
        dcp.save({"weights": distribute_tensor(weights, mesh, [Shard(0)])}, checkpoint_id="out/sharded")
        whole = {"weights": torch.zeros_like(weights)}
        dcp.load(whole, checkpoint_id="out/sharded")
        assert whole["weights"].equal(weights)

        for turn in range(WORLD):
            if turn == RANK:
                parts = np.load("out/parts.npy", mmap_mode="r+")
                parts[RANK] = RANK + 1
                parts.flush()
                del parts
            dist.barrier()
        database = sqlite3.connect("out/runs.db", 60, isolation_level=None)
        for _ in range(10):
            database.execute("insert into runs values (?)", [RANK])
        for lock in (FileLock, SoftFileLock) * 5:
            with lock(f"out/{lock.__name__}.lock"):
                write(f"out/{lock.__name__}.txt", "x", "a")
        dist.barrier()
        tell(rows=database.execute("select count(*) from runs").fetchone()[0], sum=int(np.load("out/parts.npy").sum()))
        tell(turns=[len(open(f"out/{name}.txt").read()) for name in (FileLock.__name__, "SoftFileLock")])
    """
    run = project.torch_job(body, shared=["out"], condition=["nfs"], ranks_per_node=2).assert_passed()
    assert run.facts(3) == {"rows": 40, "sum": 10 * 4096, "turns": [20, 20]}


def test_a_librarys_test_for_a_file_is_not_taken_for_the_users(project):
    """Each rank asks `Path.exists` about the checkpoint before it, and only to warn."""
    body = """
        import torch.distributed.checkpoint as dcp

        dist.init_process_group("gloo")
        for _ in range(3):
            dcp.save({"weights": torch.ones(4)}, checkpoint_id="out/last")
    """
    run = project.torch_job(body, shared=["out"], condition=["nfs"]).assert_passed()
    assert run.events(StaleAnswer)


@pytest.mark.parametrize("name", ["ddp", "resume"])
@pytest.mark.parametrize("runtime", ["namespaces", pytest.param("docker", marks=pytest.mark.sweep)])
def test_the_correct_scenarios_pass(project, runtime, name):
    project.runtime = runtime
    project.run(name, condition=["nfs"], warm=True).assert_passed()


@pytest.mark.parametrize(("in_loop", "what"), [(True, []), (False, ["across-training"])])
def test_only_a_look_that_is_not_renewed_at_each_step_is_spared_by_long_training(project, in_loop, what):
    body = f"""
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        {in_loop} or os.path.exists("out/stop")
        for step in range(4):
            optimizer.step()
            dist.barrier()
            if RANK == 0 and step == 3:
                write("out/stop")
            dist.barrier()
            ({in_loop} or step == 3) and os.path.exists("out/stop")
    """
    assert project.torch_job(body, shared=["out"], condition=["nfs"]).only("stale-view", [1]).what == what
