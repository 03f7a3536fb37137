"""The image in compose/, on an engine that is reached over TCP and is asked for none of its host's files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from distlab.scenario.loading.bundled import bundled_folder
from support.engines import lose_callers_files
from support.images import python_image, torch_image


def on_base(image):
    return f"CPU_BASE={image}"


def run_as_on_a_mac(engine, folder, build_args, *options):
    command = [sys.executable, Path(__file__).with_name("like_macos.py"), "run", "ddp", "--out", "run", *options]
    env = os.environ | {"DISTLAB_BUILD_ARGS": build_args, "DISTLAB_RUNTIME": "auto"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((folder / "run/result.json").read_text())
    verdicts = {check["name"]: check["verdict"] for check in result["checks"]}
    assert (result["runtime"], verdicts["rank_zero_only"]) == ("docker", "pass")
    assert (folder / "run/files/node0/out/model.pt").exists()
    assert sorted(engine.nodes()) == ["node0", "node1"] and engine.host_paths() == []
    return verdicts


def test_as_on_a_mac_a_bundled_scenario_builds_its_own_image(engine, tmp_path):
    changes = ["--set", "checks={rank_zero_only: [out/model.pt]}", "--launcher", "env", "--independent"]
    job = ["sh", "-c", '[ "$RANK" != 0 ] || (mkdir -p out && echo weights > out/model.pt)']
    run_as_on_a_mac(engine, tmp_path, f"{on_base(python_image())} PACKAGES=pip", *changes, "--", *job)


@pytest.mark.sweep
def test_as_on_a_mac_ddp_builds_its_own_image_and_passes(engine, tmp_path):
    assert run_as_on_a_mac(engine, tmp_path, on_base(torch_image()))["metrics"] == "pass"


@pytest.mark.sweep
def test_a_planted_bug_is_found(remote_project, engine, monkeypatch):
    project = remote_project
    shutil.copytree(bundled_folder("scenarios") / "ddp", project.path, dirs_exist_ok=True)
    correct = (project.path / "train.py").read_text()
    project.write("train.py", correct.replace("dist.get_rank() == 0", 'os.environ["LOCAL_RANK"] == "0"'))
    monkeypatch.setenv("DISTLAB_BUILD_ARGS", f"{on_base(torch_image())} 'PACKAGES=numpy torch>=2.4'")
    run = project.run("scenario.yaml", build=str(bundled_folder("compose")), warm=True, set=["checks.metrics=[]"])

    assert project.line_of("torch.save", "train.py") in run.only("non-zero-writer", [2]).message
    assert engine.host_paths() == []


def test_an_engine_that_cannot_see_the_caller_builds_only_for_bundled_scenarios(remote_project, engine, monkeypatch):
    engine.rewrite = lose_callers_files
    monkeypatch.setenv("DISTLAB_BUILD_ARGS", f"{on_base(python_image())} PACKAGES=pip")
    assert "give the nodes an `image`" in remote_project.job("pass").unknown()

    changes = ["checks={}", "jobs.train.independent=true"]
    run = remote_project.run("ddp", command=["python", "-V"], launcher="env", set=changes)
    assert "Python 3.10" in run.assert_passed().log(0)


@pytest.mark.parametrize("choice", ["CPU_BASE={good} CUDA_BASE=", "CUDA=1 CUDA_BASE={good} CPU_BASE="])
def test_the_dockerfile_takes_either_base(docker_project, monkeypatch, choice):
    monkeypatch.setenv("DISTLAB_BUILD_ARGS", f"{choice.format(good=python_image())} PACKAGES=pip")
    run = docker_project.run(command="python -V", launcher="env", nodes=1, build=str(bundled_folder("compose")))
    assert "Python 3.10" in run.assert_passed().log(0)
