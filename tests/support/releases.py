"""A pytest plugin for `make test-versions`. It deselects the tests of what the installed torch does not have."""

import re
from importlib.metadata import version

from packaging.specifiers import SpecifierSet

# The tests, by a pattern in their ids, and the releases that have what their jobs call.
_ONLY_ON = {
    r"\[flex": ">=2.5",
    r"\[varlen": ">=2.11",
    "a_wider_result": ">=2.8",
    r"\[accelerator": ">=2.7",
    # FSDP2 without GPUs.
    r"(training|gradients|evaluation)/.*(fsdp2|hsdp|inside_fsdp|shards_norm\[fsdp)": ">=2.7",
    # There gloo's reduce-scatter sums where it should average, and the lab rightly finds a wrong gradient.
    r"all_shards\[fsdp2": "!=2.8.*",
    "torchs_pipeline_parallelism": ">=2.6",
    "a_warning_still_names": ">=2.13",
    # The flight recorder for gloo.
    "the_recorder": ">=2.8",
    # From 2.16 it passes over a call that goes straight to a backend, and only those can outrun the lab.
    "the_recorder_forgot": "<2.16",
    r"\[split_group": ">=2.6",
    "random_dtensors": ">=2.6",
    "staged_checkpoints": ">=2.9",
    # TorchScript.
    r"scripted|\[transformed|each_form_of_dropout": "<2.16",
}


def pytest_collection_modifyitems(config, items):
    absent = [tests for tests, releases in _ONLY_ON.items() if version("torch") not in SpecifierSet(releases)]
    lacking = [item for item in items if any(re.search(tests, item.nodeid) for tests in absent)]
    config.hook.pytest_deselected(items=lacking)
    items[:] = [item for item in items if item not in lacking]
