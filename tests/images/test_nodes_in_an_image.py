"""Nodes in an image that has only Python."""

import os
import socket

import pytest
from distlab.lab.runner import Runner
from support.images import image_without_python, python_image
from support.jobs import Project


def test_the_project_is_copied_as_it_is_less_what_no_node_needs(remote_project, engine):
    project = remote_project
    for name in ("données/a b.txt", "secret.txt", "env/pyvenv.cfg", "out/old.txt"):
        project.write(name, "caller's")
    project.write("run.sh", "#!/bin/sh\necho ran\n").chmod(0o755)
    (project.path / "large.bin").write_bytes(b"x" * 3_000_001)
    (project.path / "link").symlink_to("données")
    os.mkfifo(project.path / "pipe")
    body = """
        write(f"out/{RANK}"), write(f"private{RANK}")
        barrier()
        ran = subprocess.check_output("./run.sh", text=True)
        tell(top=sorted(os.listdir()), shared=sorted(os.listdir("out")), linked=open("link/a b.txt").read(), ran=ran)
        tell(size=os.path.getsize("large.bin"), cwd=os.getcwd(), python=sys.version[:4])
        tell(may_change_lab=os.access("/.distlab/lib/distlab", os.W_OK), links=socket.if_nameindex())
    """
    facts = project.job(body, image=python_image(), shared=["out"], hide=["secret.txt"]).assert_clean().facts(1)

    top = ["données", "job.py", "large.bin", "link", "out", "peers.py", "private1", "run.sh"]
    assert [name for name in facts["top"] if name != "__pycache__"] == top
    assert (facts["shared"], facts["linked"], facts["ran"]) == (["0", "1", "old.txt"], "caller's", "ran\n")
    assert (facts["size"], facts["cwd"], facts["python"]) == (3_000_001, str(project.path), "3.10")
    assert not facts["may_change_lab"] and "eth0" in dict(facts["links"]).values()
    assert engine.host_paths() == [] and not (project.path / "out/0").exists()


def test_findings_need_nothing_but_python(docker_project):
    body = """
        import distlab
        distlab.record("loss", RANK)
        write("out/log.txt")
        write("metrics.json", json.dumps({"loss": RANK}))
        server = socket.create_server(("", 7777))
        barrier()
    """
    metric = {"published": {"json": "metrics.json", "key": "loss"}, "equals": {"mean": {"recorded": "loss"}}}
    checks = {"rank_zero_only": ["metrics.json", "absent.pt"], "ports": {"allowed": [29400]}, "metrics": [metric]}
    scenario = {"jobs": {"main": {}}, "checks": checks}
    run = docker_project.job(body, source=scenario, image=python_image(), shared=["out"])

    expected = ["dump-missing", "metric-mismatch", "non-zero-writer", "port-not-allowed", "write-conflict"]
    assert run.kinds == expected, run
    sources = {each.kind: each.source for each in run.result.findings}
    assert sources["non-zero-writer"] == docker_project.line_of("with open(path, mode)", "peers.py")
    assert sources["port-not-allowed"] == docker_project.line_of("7777")


@pytest.mark.parametrize(
    ("kind", "body", "conditions"),
    [
        ("missing-on-node", "RANK or write('a.pt')\nbarrier()\nopen('a.pt')", []),
        ("port-in-use", "barrier()", ["busy-ports: [29400]"]),
    ],
)
def test_failures_are_explained(docker_project, kind, body, conditions):
    docker_project.job(body, image=python_image(), condition=conditions).only(kind)


def test_the_images_user_and_variables_hold_and_its_entrypoint_does_not(docker_project):
    dockerfile = f"""
        FROM {python_image()}
        RUN mkdir -p /home/app/.local/lib/python3.10/site-packages && echo app:x:4321:4322::/home/app: >> /etc/passwd \\
            && echo "where = 'user site'" > /home/app/.local/lib/python3.10/site-packages/mine.py
        ENV FLAVOUR="a=b c"
        USER app
        ENTRYPOINT ["false"]
    """
    docker_project.write("Dockerfile", dockerfile)
    body = """
        import mine
        write("new"), write(os.path.expanduser("~/new")), write("job.py", "", "a"), barrier()
        tell(ids=[os.getuid(), os.getgid()], flavour=os.environ["FLAVOUR"], where=mine.where)
    """
    run = docker_project.job(body, build=".").assert_passed()
    assert run.facts(1) == {"ids": [4321, 4322], "flavour": "a=b c", "where": "user site"}


def test_a_python_in_the_home_folder_is_not_covered(docker_project, monkeypatch):
    image = python_image()
    monkeypatch.setenv("HOME", "/opt")
    docker_project.job("write(os.path.expanduser('~/x'))", image=image, nodes=1).assert_clean()


def test_what_cannot_run_in_an_image_is_unknown_with_the_reason(docker_project, monkeypatch):
    def reason(**options):
        return docker_project.job("pass", **{"image": python_image(), **options}).unknown()

    assert "neither `python` nor `python3`" in reason(image=image_without_python())
    assert "libfaketime in the image" in reason(condition=["clock-skew"])
    assert "would cover the image's /opt/conda/bin/python" in reason(private=["/opt/conda"])
    assert "invalid reference format" in reason(image="Not An Image")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "could not pull it" in reason(image=f"127.0.0.1:{closed.getsockname()[1]}/absent")
    docker_project.write("data/set.bin", "x" * 600_000)
    monkeypatch.setenv("DISTLAB_COPY_LIMIT_GB", "0.001")
    assert f"most of it in {docker_project.path}/data" in reason()
    docker_project.runtime = "namespaces"
    assert "an image needs the docker or the kubernetes runtime" in reason()


@pytest.mark.needs("docker")
def test_an_engine_behind_ssh(tmp_path, monkeypatch):
    """The stand-in for ssh runs the remote half of the `docker` command on this machine."""
    image, ssh = python_image(), tmp_path / "bin/ssh"
    ssh.parent.mkdir()
    own = os.environ.get("DOCKER_HOST", "")
    ssh.write_text(f"#!/bin/sh\necho >> {tmp_path}/calls\nDOCKER_HOST={own} exec docker system dial-stdio\n")
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_HOST", "ssh://127.0.0.1")
    with Runner() as lab:
        project = Project(lab, tmp_path, "docker")
        project.job("barrier()", image=image).assert_clean()
    assert (tmp_path / "calls").exists()

    # A real ssh is slower to fail than the first request is to arrive.
    ssh.write_text("#!/bin/sh\nhead -c 1 >/dev/null; echo 'Permission denied (publickey).' >&2; exit 255\n")
    with Runner() as project.lab:
        assert "Permission denied (publickey)" in project.job("barrier()", image=image).unknown()
