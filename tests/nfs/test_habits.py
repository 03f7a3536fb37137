"""The lab's folder against a real NFS. `make test-nfs` asks the real one, and `make test` uses its stored answers."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from nfs.habits import ATTRIBUTE_S, HABITS, MISSING_S

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / ".tools/nfs"
STORED = HERE / "answers.json"


def answers_in(output):
    return {name: found for line in re.findall(r"ANSWERS (.*)", output) for name, found in json.loads(line).items()}


@pytest.mark.sweep
def test_a_real_nfs_gives_the_stored_answers(tmp_path):
    """With RECORD=1 it stores them."""
    caching = f"acregmin={ATTRIBUTE_S},acregmax={ATTRIBUTE_S},acdirmin={MISSING_S},acdirmax={MISSING_S}"
    kernel = "mem=512M rootfstype=hostfs rootflags=/ ro con=null con0=null,fd:1 ssl=null quiet"
    # A guest whose process 1 has exited spins for ever, and ends only with its namespace.
    command = ["timeout", "-s", "KILL", "400", "unshare", "-npf", "--kill-child", TOOLS / "usr/bin/linux.uml"]
    command += [*kernel.split(), f"uml_dir={tmp_path}", f"init={HERE}/guest", f"TOOLS={TOOLS}", f"CACHING={caching}"]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    real = answers_in(output)
    assert real.keys() == HABITS.keys() and "no answer" not in output, output
    if os.environ.get("RECORD"):
        lines = {
            name: ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in real[name].items()) for name in real
        }
        STORED.write_text("{\n" + ",\n".join(f' "{name}": {{\n{text}\n }}' for name, text in lines.items()) + "\n}\n")
    assert real == json.loads(STORED.read_text())


@pytest.mark.needs("fuse")
@pytest.mark.parametrize("name", HABITS)
@pytest.mark.parametrize("runtime", ["namespaces", pytest.param("docker", marks=pytest.mark.sweep)])
def test_the_lab_gives_the_same(project, runtime, name):
    shutil.copy(HERE / "habits.py", project.path)
    project.runtime, locks = runtime, "shared" if name == "files" else name
    condition = f"nfs: {{attribute_seconds: {ATTRIBUTE_S}, missing_seconds: {MISSING_S}, locks: {locks}}}"
    run = project.run(
        command=f"python habits.py {name} ranks out", launcher="env", shared=["out"], condition=[condition]
    )
    assert answers_in(run.log(0)).get(name) == json.loads(STORED.read_text())[name]
