"""Who gets FUSE, what happens without it, and when the hunt and the audit try the condition."""

import os
import subprocess
import sys
import textwrap

import pytest
from distlab.lab.runner import Runner
from nfs.test_findings import LOOKS_AGAIN
from support.engines import remote_engine
from support.images import python_image
from support.jobs import PEERS, PLAIN, Project

pytestmark = pytest.mark.needs("fuse", "namespaces")
LOOKS = "os.makedirs('out', exist_ok=True)" + textwrap.dedent(LOOKS_AGAIN)


@pytest.fixture
def distlab(tmp_path):
    (tmp_path / "peers.py").write_text(PEERS)

    def distlab(*words, job=LOOKS, has_fuse=True):
        (tmp_path / "job.py").write_text(PLAIN + job)
        # The device is covered in a mount namespace of the command's own.
        hiding = (
            [] if has_fuse else ["unshare", "-rm", "sh", "-c", 'mount --bind /dev/null /dev/fuse && exec "$@"', "-"]
        )
        command = [*hiding, sys.executable, "-m", "distlab", words[0], "--runtime=namespaces", *words[1:]]
        command += ["--launcher=env", "--", "python", "job.py"] * (words[0] != "doctor")
        variables = os.environ | {"DISTLAB_STATE_DIR": f"{tmp_path}.state", "COLUMNS": "300"}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
        return done.returncode, done.stdout + done.stderr

    return distlab


def test_without_fuse_a_run_is_unknown_and_doctor_has_the_cure(distlab):
    status, output = distlab("run", "--condition=nfs", has_fuse=False)
    assert status == 3 and "cannot mount FUSE" in output and "chmod 666 /dev/fuse" in output
    assert "chmod 666 /dev/fuse" in distlab("doctor", has_fuse=False)[1]
    assert "two nodes mounted FUSE" in distlab("doctor")[1]


def test_an_audit_tries_it_where_it_can(distlab):
    status, output = distlab("audit", "--shared=out")
    assert status == 1 and "stale-view" in output and "--condition nfs" in output, output
    status, output = distlab("audit", "--shared=out", has_fuse=False)
    assert status == 0 and "FUSE cannot be mounted here" in output, output
    assert "nfs" not in distlab("audit", "--shared=out", job="barrier(); write(f'out/{RANK}')")[1].replace(
        "test_trying", ""
    )


@pytest.mark.needs("torch")
def test_an_audit_does_not_blame_a_cache_that_outlasted_training(distlab):
    job = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
os.path.exists("out/best.pt")
for step in range(2):
    model(torch.full((2, 4), 2.0 * RANK + step)).sum().backward()
    optimizer.step()
if RANK == 0:
    torch.save(model.state_dict(), "out/best.pt")
dist.barrier()
torch.load("out/best.pt")
"""
    skipped = [f"--skip={name}" for name in ("resume", "gradients", "evaluation", "data")]
    status, output = distlab("audit", "--shared=out", "--ranks-per-node=1", *skipped, job=job)
    assert status == 0 and "a run that trains for over a minute is spared" in " ".join(output.split()), output
    # Another finding of the same run does not hide it.
    job = "write('out/both', str(RANK))" + job
    status, output = distlab("audit", "--shared=out", "--ranks-per-node=1", *skipped, job=job)
    assert status == 1 and "a run that trains for over a minute is spared" in " ".join(output.split()), output


@pytest.mark.needs("torch")
def test_a_failure_that_no_cold_run_repeats_names_its_cluster(distlab):
    job = LOOKS + "assert 'torch' not in sys.modules or '/out fuse' not in open('/proc/self/mounts').read()"
    output = " ".join(distlab("audit", "--shared=out", job=job)[1].split())
    assert "with nfs, a warm run gave rank-failed" in output and "see the run nfs" in output, output


def test_a_hunt_tries_it_when_ranks_share_files(distlab):
    status, output = distlab("hunt", "--first", "--shared=out")
    assert status == 1 and "stale-view" in output and "2 nodes of 1 rank, with nfs" in output, output


@pytest.mark.needs("docker")
def test_containers_get_the_device_and_the_capability_only_under_it(tmp_path, monkeypatch):
    image = python_image()
    with remote_engine(monkeypatch) as engine, Runner() as lab:
        project = Project(lab, tmp_path, "docker")
        for conditions, kinds in (([], []), (["nfs"], ["stale-view"])):
            body = LOOKS + "tell(powers=[line.split()[1] for line in open('/proc/self/status') if 'CapBnd' in line])"
            run = project.job(body, image=image, shared=["out"], condition=conditions)
            given = engine.nodes()["node1"]["HostConfig"]
            assert ("SYS_ADMIN" in given["CapAdd"], "/dev/fuse" in str(given.get("Devices"))) == (bool(conditions),) * 2
            assert run.kinds == kinds and not int(run.facts(1)["powers"][0], 16) >> 21 & 1
