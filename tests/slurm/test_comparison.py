"""The same batch scripts on Debian's Slurm and on the lab. `make test-slurm` runs all of this.

answers.json holds what Slurm did, so that `make test` can hold the lab to it where there is no Slurm.
To add a script, put it in scripts/ and run `make test-slurm RECORD=1`.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.real_slurm import ANSWERS, SCRIPTS, on_slurm, on_the_lab, recorded_answers

_QUICK = """
    array-list export-none gpus-of-a-step gpus-tasks-per-gpu queue-of-one refused-dos-line-ends refused-no-interpreter
    requeue-itself scontrol-show shape-gpus shape-uneven signal-cancel-the-job signal-from-scancel signal-term-to-srun
    status-kill-on-bad-exit steps-counts steps-from-variables steps-too-large steps-wait-their-turn submit-after
    submit-and-wait variables-gpus variables-preserved
"""
# They spend most of their time waiting, and those that wait for a warning the longest.
_CLUSTERS_AT_ONCE = 5


@pytest.fixture(scope="module")
def slurms_answers(tmp_path_factory):
    names = sorted(SCRIPTS, key=lambda name: not name.startswith("warned"))
    folders = [tmp_path_factory.mktemp(name) for name in names]
    with ThreadPoolExecutor(_CLUSTERS_AT_ONCE) as pool:
        answers = dict(zip(names, pool.map(on_slurm, names, folders), strict=True))
    if os.environ.get("RECORD"):
        ANSWERS.write_text(json.dumps(answers, indent=1, sort_keys=True) + "\n")
    return answers


@pytest.mark.sweep
@pytest.mark.parametrize("name", SCRIPTS)
def test_real_slurm_does_what_is_recorded(slurms_answers, name):
    assert slurms_answers[name] == recorded_answers()[name]


@pytest.mark.parametrize(
    "name", [x if x in _QUICK.split() else pytest.param(x, marks=pytest.mark.sweep) for x in SCRIPTS]
)
def test_the_lab_does_what_slurm_did(project, name):
    assert on_the_lab(name, project) == recorded_answers()[name]


def test_every_script_has_an_answer_that_says_something():
    answers = recorded_answers()
    assert sorted(answers) == SCRIPTS and set(_QUICK.split()) <= set(SCRIPTS)
    for name, answer in answers.items():
        assert (answer["status"] == ["refused"]) == name.startswith("refused"), name
        assert name.startswith("refused") or any(answer["output"].values()), name
