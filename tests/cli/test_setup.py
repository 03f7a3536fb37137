import json
import re

import jsonschema
import pytest
from distlab.cli.app import COMMANDS
from distlab.cli.extras import describe
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from ruamel.yaml import YAML


def test_help_names_every_command(cli):
    assert re.findall(r"^  ([a-z]+)  ", cli("--help"), re.M) == list(COMMANDS)


def test_init_writes_a_scenario_whose_examples_are_all_valid(cli):
    cli.write("src/train.py", "")
    assert "`python src/train.py`" in cli("init")
    file = cli.path / "scenario.yaml"
    text = file.read_text()
    assert load_scenario(file).jobs["main"].argv == ["python", "src/train.py"]
    assert "exists already" in cli("init", "--", "python", "other.py", status=2)
    assert file.read_text() == text

    file.write_text(re.sub(r"^( *)# (\w+: )", r"\1\2", text, flags=re.M))
    scenario = load_scenario(file)
    assert scenario.matrix and scenario.checks["metrics"].root and scenario.cluster.shared
    jsonschema.validate(YAML(typ="safe").load(file), json.loads(cli("schema")))


def test_init_keeps_the_options_and_the_commands_words(cli):
    command = ["python", "my train.py", "--tag", "a: #b", "1e-5", "", "gr\u00fc\u00df \U0001f600", "true"]
    options = {"nodes": 3, "env": ["LR=1e-5", "ON=no"], "condition": ["busy-ports=80"], "rank_zero_only": ["*.pt"]}
    words = [
        word
        for name, values in options.items()
        for value in (values if isinstance(values, list) else [values])
        for word in (f"--{name.replace('_', '-')}", value)
    ]
    cli("init", "big.scenario.yaml", *words, "--", *command)
    wanted = load_scenario(None, Overrides.from_options(command=command, ranks_per_node=2, **options), base=cli.path)
    assert load_scenario(cli.path / "big.scenario.yaml").model_dump() == wanted.model_dump()


def test_list_shows_bundled_scenarios_and_the_projects_own(cli):
    cli.write("tests/big.scenario.yaml", "\ufeff# Eight \x1b[2Jnodes.\r\njobs: {}")
    for name in ("scenario.yaml", "history.jsonl"):
        cli.write(f"old-run/{name}", "")
    output = cli("list")
    assert re.search(r"^  ddp +Plain PyTorch DDP", output, re.M)
    assert "tests/big.scenario.yaml" in output and "old-run" not in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("line", "offered"), [("distlab re", "replay"), ("distlab run dd", "ddp"), ("distlab run --condition no", "no-dns")]
)
def test_the_shell_completes(cli, line, offered):
    asked = {"_DISTLAB_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert cli(**asked).split()[0] == offered


@pytest.mark.needs("docker", "namespaces", "libfaketime")
def test_doctor_tries_each_runtime(cli):
    output = cli("doctor", DISTLAB_RUNTIME="auto")
    assert {"docker", "namespaces", "libfaketime", "ddp"} <= set(re.findall(r"^  ok +(\S+)", output, re.M))
    assert "Ready: runs use docker, and warm runs namespaces." in output


@pytest.mark.parametrize("extra", ["aim", "hivemind"])
def test_an_extra_says_where_it_stops_or_how_to_get_it(extra):
    assert describe(extra, 13, {}) == (False, extra, f"{extra} stops at Python 3.12, and this is 3.13")
    assert describe(extra, 12, {})[2].endswith(f"pip install 'distlab[{extra}]'")
    assert describe("ddp", 13, {"torch": "1.13.0", "numpy": "2.0"})[2].startswith("needs torch>=")
