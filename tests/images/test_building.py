import os
import secrets

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.cluster.images import image_source, with_callers_arguments
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.building import find_or_build
from distlab.runtimes.docker.dockerfile import base_images, copied_names
from distlab.scenario.loading.loader import load_scenario
from support.images import python_image
from support.needs import require


@pytest.fixture
def build(docker_project):
    """Gives the image's id, and whether it had to be built."""
    require("docker")
    made = {}

    def build(path="."):
        document = {"cluster": {"build": path}, "jobs": {"main": {"command": "true"}}}
        told = []
        source = image_source(load_scenario(document, base=docker_project.path))
        details = find_or_build(api, with_callers_arguments(source, Caller.now()), told.append)
        made.update(dict.fromkeys(details["RepoTags"]))
        return details["Id"], bool(told)

    with engine.connect(Caller.now()) as api:
        yield build
        for tag in reversed(made):
            api.remove_image(tag)


def test_an_image_is_built_again_only_when_what_goes_into_it_changes(docker_project, build):
    write = docker_project.write
    write("docker/Dockerfile", "\ufeffFROM scratch\r\nCOPY needs \\\r\n  /needs\r\n")
    needs = write("needs/base.txt", secrets.token_hex())
    write(".dockerignore", "**/*.log\n!needs/kept.log\n")
    first, was_built = build("docker/Dockerfile")
    assert was_built

    for name in ("train.py", "needs/noise.log", "needs/.distlab/runs/1/result.json", "needs/env/pyvenv.cfg"):
        write(name, "new")
    os.utime(needs, (0, 0))
    assert build("docker/Dockerfile") == (first, False)

    write("needs/kept.log", "new")
    second, was_built = build("docker/Dockerfile")
    assert was_built and second != first


def test_a_new_base_under_the_old_name_is_noticed(docker_project, build):
    name, ids = f"distlab-test-base:{secrets.token_hex(4)}", []
    docker_project.write("Dockerfile", f"ARG BASE={name}\nFROM $BASE\nLABEL a=b\n")
    docker_project.write("base/Dockerfile", "FROM scratch\nCOPY version /\n")
    with engine.connect(Caller.now()) as api:
        for version in "12":
            docker_project.write("base/version", name + version)
            api.tag(build("base")[0], *name.split(":"))
            ids.append(build()[0])
            api.remove_image(name)
    assert ids[0] != ids[1]


def test_a_build_that_fails_says_why(docker_project, build, monkeypatch):
    with pytest.raises(LabError, match=r"cannot read .*Dockerfile"):
        build()
    docker_project.write("Dockerfile", f"FROM {python_image()}\nRUN echo no such $((6 * 7)) >&2; false\n")
    with pytest.raises(LabError, match=r"(?s)did not build.*no such 42"):
        build()
    monkeypatch.setenv("DISTLAB_BUILD_ARGS", "PACKAGES=a b")
    with pytest.raises(LabError, match="NAME=VALUE"):
        build()


@pytest.mark.parametrize(
    ("instruction", "names"),
    [
        ("copy --chown=1:1 ./a.txt /src/b/c /x/", ["a.txt", "src"]),
        ('ADD ["my file", "req*.txt", "/x/"]', ["my file", "req*.txt"]),
        ("COPY --link --from=builder /opt /opt", []),
        ("COPY a \\\n# a comment\n\n  b /x/", ["a", "b"]),
        ("COPY . /app", ["*"]),
        ("COPY $WHICH /app", ["*"]),
        ("RUN --mount=type=cache,target=/c --mount=type=bind,source=uv.lock,target=/l uv sync", ["uv.lock"]),
        ("RUN --mount=target=/src make", ["*"]),
    ],
)
def test_what_a_dockerfile_copies(instruction, names):
    assert copied_names(f"FROM x\n{instruction}\n") == names


def test_the_bases_of_a_dockerfile():
    text = 'ARG V="3.11"\nARG GPU\nARG B=${GPU:+cuda:$V}\nFROM --platform=x ${B:-python:$V} AS a\nARG V=0\nFROM b:${V}'
    assert base_images(text, {}) == ["python:3.11", "b:3.11"]
    assert base_images(text, {"GPU": "1", "V": "9"}) == ["cuda:9", "b:9"]
