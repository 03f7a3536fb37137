"""Which node gets which GPU, on a machine with a stand-in nvidia-smi and stand-in device files."""

import os
import tempfile
from pathlib import Path

import pytest
from distlab.lab.runner import Runner
from distlab.runtimes import nvidia
from support.engines import remote_engine
from support.gpus import have_a_gpu_for_each_node
from support.images import python_image
from support.jobs import Project

LOOK = """
    barrier()
    folder = os.environ["DEVICES"] if os.path.isdir(os.environ["DEVICES"]) else "/dev"
    names = sorted(name for name in os.listdir(folder) if name.startswith("nvidia"))
    tell(devices=[name for name in names if open(f"{folder}/{name}", "r+b", 0).read(1) == b"\\0"])
    tell(host=os.environ.get("NCCL_HOSTID"))
"""


def nvidia_smi(count, split=()):
    """The device files are numbered backwards, since they need not follow the indices."""
    gpus = "".join(
        f"<gpu><product_name>Test X1</product_name><uuid>GPU-{index}abc</uuid>"
        f"<mig_mode><current_mig>{'Enabled' if index in split else 'N/A'}</current_mig></mig_mode>"
        f"<minor_number>{count - 1 - index}</minor_number></gpu>"
        for index in range(count)
    )
    return f"#!/bin/sh\necho 'WARNING: infoROM is corrupted'\necho '<nvidia_smi_log>{gpus}</nvidia_smi_log>'\n"


class Machine:
    def __init__(self, programs, devices):
        self._program = programs / "nvidia-smi"
        self.devices = devices

    def fit(self, count, script=None, **options):
        self._program.write_text(script or nvidia_smi(count, **options))
        self._program.chmod(0o755)
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{number}" for number in range(count))):
            (self.devices / name).symlink_to("/dev/zero")

    def look(self, project, **options):
        return project.job(LOOK, env=[f"DEVICES={self.devices}"], **options)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    # A node's own /tmp would cover device files there.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as devices:
        monkeypatch.setattr(nvidia, "DEVICE_FOLDER", Path(devices))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield Machine(tmp_path, Path(devices))


def remark(run):
    (note,) = run.assert_passed().result.notes
    return note.message


def test_each_rank_gets_its_own_gpu_and_each_node_is_a_host(project_on_each_runtime, machine):
    machine.fit(4)
    run = machine.look(project_on_each_runtime, set=["jobs.main.ranks_per_node=[2, 1]"])

    assert run.result.gpus == "real" and "(Test X1): node0 has GPU 0, 1; node1 has GPU 2" in remark(run)
    assert run.facts(0) == {"devices": ["nvidia-uvm", "nvidia2", "nvidia3", "nvidiactl"], "host": "node0"}
    assert run.facts(2) == {"devices": ["nvidia-uvm", "nvidia1", "nvidiactl"], "host": "node1"}


def test_fewer_gpus_than_ranks_uses_none_and_says_so(project, machine):
    machine.fit(3)
    run = machine.look(project, ranks_per_node=2)
    assert run.result.gpus == "none" and "makes 4 GPUs, and the machine has 3" in remark(run)
    assert run.facts(0) == {"devices": [], "host": None}
    assert machine.look(project, gpus="none").assert_clean().facts(0)["devices"] == []


@pytest.mark.parametrize(("present", "words"), [(0, "the machine has none"), (3, "the machine has 3")])
def test_asking_for_absent_gpus_is_unknown(project, machine, present, words):
    machine.fit(present)
    reason = machine.look(project, gpus="2").unknown()
    assert f"makes 4 GPUs, and {words}" in reason and "--gpus simulated" in reason


@pytest.mark.parametrize(
    ("visible", "words"),
    [
        ("3, GPU-1a", "node0 has GPU 3; node1 has GPU 1"),
        ("3,-1,1", "CUDA_VISIBLE_DEVICES allows 1"),
        ("", "CUDA_VISIBLE_DEVICES allows none"),
    ],
)
def test_only_the_callers_gpus_are_used(project, machine, monkeypatch, visible, words):
    machine.fit(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert words in remark(machine.look(project))


def test_a_count_is_per_node_and_passes_split_gpus_over(project, machine):
    machine.fit(5, split=[1])
    assert "node0 has GPU 0, 2; node1 has GPU 3, 4" in remark(machine.look(project, gpus="2"))


def test_a_broken_driver_is_named(project, machine):
    machine.fit(2, "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18\n")
    assert "version mismatch" in remark(machine.look(project))
    assert "version mismatch" in machine.look(project, gpus="1").unknown()


def test_a_missing_device_file_is_named(project, machine):
    machine.fit(2)
    (machine.devices / "nvidia-uvm").unlink()
    assert "nvidia-modprobe" in machine.look(project, gpus="1").unknown()


@pytest.mark.parametrize(
    ("driver", "second"), [("", ["GPU-1abc"]), ("cdi", ["nvidia.com/gpu=1"]), ("neither", None)], ids=repr
)
@pytest.mark.needs("docker")
def test_an_image_gets_its_gpus_from_the_engine(tmp_path, monkeypatch, driver, second):
    def grant_own_kind(container):
        """The real engine never sees a request that is granted, and knows no driver of the others."""
        requests = container["HostConfig"].pop("DeviceRequests", None) or []
        refused = [each | {"Driver": "absent"} for each in requests if each["Driver"] != driver]
        container["HostConfig"]["DeviceRequests"] = refused
        if container["Entrypoint"][0] == "nvidia-smi":
            container["Entrypoint"] = ["sh", "-c", nvidia_smi(2)]

    image = python_image()
    with remote_engine(monkeypatch) as engine, Runner() as lab:
        engine.rewrite = grant_own_kind
        run = Project(lab, tmp_path, "docker").job("barrier()", image=image, gpus="1")
    if second is None:
        assert "NVIDIA Container Toolkit" in run.unknown()
    else:
        assert "node1 has GPU 1" in remark(run)
        (request,) = engine.nodes()["node1"]["HostConfig"]["DeviceRequests"]
        assert (request["Driver"], request["DeviceIDs"]) == (driver, second)


def test_nccl_does_without_the_call_that_docker_forbids(project, machine):
    machine.fit(2)
    run = project.job('barrier(); tell(enabled=os.environ["NCCL_CUMEM_HOST_ENABLE"])').assert_passed()
    assert run.facts(0) == {"enabled": "0"}


def test_nccl_takes_no_fixed_port(project, machine):
    machine.fit(2)
    run = project.job('barrier(); tell(enabled=os.environ["NCCL_RAS_ENABLE"])').assert_passed()
    assert run.facts(0) == {"enabled": "0"}


def test_srun_gives_each_task_its_own_real_gpu(project, machine):
    machine.fit(4)
    script = (
        "#!/bin/sh\n#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=1\nsrun sh -c 'echo sees $CUDA_VISIBLE_DEVICES.'\n"
    )
    project.write("job.sh", script)
    run = project.run(command=["job.sh"], launcher="sbatch", independent=True).assert_passed()
    assert run.result.gpus == "real"
    assert ["sees 0." in run.log(rank) for rank in range(4)] == [True, False, True, False]
    assert "sees 1." in run.log(1)


def test_the_tests_on_real_gpus_get_two_nodes_from_one(project, machine, tmp_path_factory, monkeypatch):
    machine.fit(1)
    have_a_gpu_for_each_node(tmp_path_factory.mktemp("programs"), monkeypatch)
    run = machine.look(project, gpus="1").assert_passed()
    assert [run.facts(rank)["host"] for rank in (0, 1)] == ["node0", "node1"]
    assert run.facts(0)["devices"] == run.facts(1)["devices"] == ["nvidia-uvm", "nvidia0", "nvidiactl"]
