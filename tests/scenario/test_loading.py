from pathlib import Path

import pytest
from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.launchers.env import EnvLauncher
from distlab.scenario.loading import bundled, loader
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario, load_stored
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model import limits
from distlab.scenario.model.declarations import LauncherTraits

JOB = "jobs:\n  train:\n    command: python train.py\n"
CLEAN = """\
cluster:
  nodes: 3
  shared: [données]
jobs:
  train:
    command: python train.py --lr 1e-5  # the rate
    independent: true
timeout: 300
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("scenario.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_scenario("scenario.yaml")

    return load


def job(**keys):
    return JOB + "".join(f"    {key}: {value}\n" for key, value in keys.items())


REFUSED = [
    (JOB + "timout: 5", 4, "unknown key 'timout'; did you mean 'timeout'?"),
    (JOB + "    ranks-per-node: 2", 4, "did you mean 'ranks_per_node'?"),
    (job(launcher="torchrn"), 4, "did you mean 'torchrun'?"),
    (job(command="again"), 4, "duplicate key 'command', first given on line 3"),
    (job(ranks_per_node="[1, 2, 3]"), 4, "each of the job's 2 nodes, but has 3"),
    (job(ranks_per_node="[1, 0]"), 4, "ranks_per_node.1: expected greater than or equal to 1"),
    (job(ranks_per_node="two"), 4, "expected a whole number or a list, not 'two'"),
    (job(ranks_per_node=limits.RANKS), 4, "past the limit"),
    (job(nodes="[node2]"), 4, "no node 'node2'; the cluster has node0 to node1"),
    (job(nodes="[node0, node0]"), 4, "none twice"),
    (job(after="trian"), 4, "did you mean 'train'?"),
    (job(after="b") + "  b: {command: x, after: train}", 4, "circle: train after b after train"),
    (job(background="yes"), 1, "every job is in the background"),
    (job(ready="{port: 1, output: up}"), 4, "exactly one of port or output"),
    (job(until="{output: a, rank: 2}"), 4, "no rank 2"),
    (job(env="{A: [1]}"), 4, "env.A: expected text"),
    (job(env="{DEVICES: 0,1}"), 4, "quote a value that holds a comma"),
    (job(env="{A:1}"), 4, "put a space after each colon"),
    (job(pass_env="[A=1]"), 4, "name alone"),
    ("jobs:\n  a:\n    launcher: env", 2, "'command' is required"),
    ("jobs:\n  a: {command: ' '}", 2, "the command is empty"),
    ("jobs:\n  a: {command: []}", 2, "the command is empty"),
    ("jobs:\n  a:\n    command: echo 'x", 3, "never closed"),
    ("jobs:\n  a:\n    command: cd x && python a.py", 3, "no shell runs the command"),
    ("jobs:\n  a:\n    command: torchrun a.py\n    launcher: mpirun", 3, "--launcher torchrun"),
    ("jobs:\n  a:\n    command: accelerate launch a.py\n    launcher: torchrun", 3, "--launcher accelerate"),
    ("jobs:\n  a:\n    command: [/opt/deepspeed, a.py]\n    launcher: torchrun", 3, "--launcher head"),
    (
        "jobs:\n  a:\n    command: python3 -m torch.distributed.launch a.py\n    launcher: mpirun",
        3,
        "starts ranks itself",
    ),
    ("jobs:\n  a:\n    command: mpirun --oversubscribe\n    launcher: mpirun", 3, "nothing to run"),
    ("jobs:\n  a:\n    command: \u201cpython a.py\u201d", 3, "curly quote"),
    ("jobs:\n  a:\n    command: python a.py \u2013epochs 2", 3, "typographic dash"),
    ("jobs:\n  a:\n \tcommand: x\n  b: {command: y}", 3, "holds a tab"),
    ("jobs:\n  ../a: {command: x}", 2, "used in file names"),
    ("jobs:\n  a: {command: x}\n  A: {command: x}", 3, "only in case"),
    ("jobs: {}", 1, "at least one job"),
    ("", 1, "this one is empty"),
    ("- a", 1, "a scenario is a map"),
    (JOB + "---\n" + JOB, 5, "second document"),
    (JOB + "cluster: {nodes: 2\ntimeout: 4", 4, "close the bracket"),
    (JOB + "checks: {rank_zero_only: [*.pt]}", 4, "quote a value that starts with *"),
    (JOB + 'until: "step \\d"', 4, "single quotes"),
    (JOB + "until: !!python/name:os.system x", 4, "not supported"),
    (JOB + "until: a\x07", 4, "U+0007"),
    (JOB.encode() + b"until: caf\xe9", 4, "save the file as UTF-8"),
    (JOB + "until: 'step ('", 4, "not a regular expression"),
    (JOB + "novelty: 1\nformat: 2", 5, "upgrade"),
    (JOB + "novelty: 1\nformat: '2'", 5, "upgrade"),
    (JOB + "format: '1'\nnovelty: 1", 5, "novelty"),
    (JOB + "project: absent", 4, "does not exist"),
    (JOB + "timeout: soon", 4, "a duration such as"),
    (JOB + "timeout: 0", 4, "more than 0"),
    (JOB + "timeout: -5m", 4, "greater than or equal to 0"),
    (JOB + "expect: [hung]", 4, "did you mean 'hang'?"),
    (JOB + "accept:\n  - kind: write_conflict", 5, "did you mean 'write-conflict'?"),
    (JOB + "accept: [{kind: hang, job: x}]", 4, "unknown job 'x'"),
    (JOB + "cluster: {nodes: true}", 4, "cannot be true"),
    (JOB + "cluster: {nodes: 1025}", 4, "limit of 1024 nodes"),
    (JOB + "cluster: {gpus: many}", 4, "'simulated' or a whole number"),
    (JOB + "cluster: {image: a, build: .}", 4, "not both"),
    (JOB + "cluster: {build: Dockerfile}", 4, "Dockerfile does not exist"),
    (JOB + "cluster: {shared: //}", 4, "belongs to the system"),
    (JOB + "cluster: {private: [/tmp/../proc/1]}", 4, "belongs to the system"),
    (JOB + "cluster: {mounts: /usr}", 4, "belongs to the system"),
    (JOB + "cluster: {shared: out, private: ./out/}", 4, "both shared and private"),
    (JOB + "cluster: {hide: ../x}", 4, "inside the project"),
    (JOB + "cluster:\n  conditions:\n    - no-dns\n    - port-theif", 7, "did you mean 'port-thief'?"),
    (JOB + "cluster:\n  conditions:\n    - slow-disk:\n        secnds: 1", 7, "did you mean 'seconds'?"),
    (JOB + "cluster: {conditions: [slow-disk: {rank: 2}]}", 4, "no rank 2"),
    (JOB + "cluster: {conditions: [slow-disk: 2]}", 4, "takes a map"),
    (JOB + "cluster: {conditions: [nat: [node7]]}", 4, "no node 'node7'"),
    (JOB + "cluster: {conditions: [{nat: , no-dns: }]}", 4, "expected one condition"),
    (JOB + "checks: {ports: {allowed: [9-1]}}", 4, "from low to high"),
    (JOB + "checks: {ports: {allowed: [http]}}", 4, "expected a port"),
    (JOB + "checks: {rank_zero_only: [{path: a, job: b}]}", 4, "unknown job 'b'"),
    (JOB + "checks:\n  metrics:\n    - {published: {recorded: a, rank: 5}, equals: 1}", 6, "no rank 5"),
    (JOB + "faults:\n  - kil: {rank: 1}", 5, "did you mean 'kill'?"),
    (JOB + "faults:\n  - when: {after: 1}", 5, "exactly one of kill"),
    (JOB + "faults:\n  - {kill: {rank: 0}, pause: {rank: 0}}", 5, "has kill and pause"),
    (JOB + "faults:\n  - kill: {rank: 0, node: node0}", 5, "exactly one of rank or node"),
    (JOB + "faults:\n  - kill: {rank: 2}", 5, "the job 'train' has ranks 0 to 1"),
    (JOB + "faults:\n  - restart:\n    when: {file: a, after: 1}", 6, "has file and after"),
    (JOB + "faults:\n  - restart:\n    when: {file: a, rank: 1}", 6, "needs `output`"),
    (JOB + "faults:\n  - partition: [[node0], [node1, node0]]", 5, "'node0' is in two groups"),
    (JOB + "faults:\n  - partition: [[node0], [node2]]", 5, "no node 'node2'"),
    (JOB + "matrix:\n  cluster.nodes:\n    - 2\n    - 0", 7, "greater than or equal to 1"),
    (JOB + "matrix:\n  cluster.node: [2]", 5, "did you mean 'nodes'?"),
    (JOB + "matrix:\n  clutser.nodes: [2]", 5, "did you mean 'cluster'?"),
    (JOB + "matrix:\n  jobs.trian.launcher: [env]", 5, "did you mean 'train'?"),
    (JOB + "matrix:\n  warm: []", 5, "at least one value"),
    (JOB + "matrix:\n  timeout: [1, 1]", 5, "given twice"),
    (JOB + "faults: [kill: {rank: 1}]\nmatrix: {cluster.nodes: [2, 1]}", 4, "in the matrix cell nodes-1"),
    (JOB + f"matrix: {{timeout: {[*range(1, 20)]}, hang_after: {[*range(1, 20)]}}}", 4, "limit of 256"),
    (JOB + "until: " + "[" * 40 + "]" * 40, 4, "nested deeper"),
    (JOB + "until: &a [*a]", 4, "no anchor 'a'"),
    ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), 6, "aliases"),
]


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_bad_file_is_refused_with_its_line_and_cause(load, content, line, cause):
    with pytest.raises(ScenarioError) as refusal:
        load(content)
    assert str(refusal.value).startswith(f"scenario.yaml:{line}: ")
    assert cause in str(refusal.value)


def test_an_oversized_file_is_refused(load):
    with pytest.raises(ScenarioError, match="limit of 256 KiB"):
        load(JOB + "#" * limits.FILE_BYTES)


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tab indents": CLEAN.replace("  ", "\t"),
    "tab after colons": CLEAN.replace(": ", ":\t"),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "non-breaking spaces": CLEAN.replace(" ", "\u00a0"),
    "zero-width spaces": CLEAN.replace("jobs", "\u200bjobs"),
    "latin-1 comment": CLEAN.encode() + b"# caf\xe9\n",
    "document markers": f"---\n{CLEAN}---\n",
    "yes": CLEAN.replace("true", "Yes"),
    "minutes": CLEAN.replace("300", "5m"),
    "words": CLEAN.replace("300", "4 min 60 s"),
    "exponent": CLEAN.replace("300", "3e2"),
    "quoted number": CLEAN.replace("nodes: 3", "nodes: '3'"),
    "one item": CLEAN.replace("[données]", "données"),
    "empty sections": CLEAN + "checks:\nfaults:\nmatrix:\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, form):
    assert load(SAVED[form]) == load(CLEAN)


def test_variables_and_arguments_keep_their_spelling(load):
    scenario = load(
        "jobs:\n  a:\n    command: [run, 1e-5, 007, True, 1.10, null]\n"
        "    env: {A: 1e-5, B: 007, C: true, D: 1.10, E: null, F: '', G: no}\n"
        "    options: {max-restarts: 1, standalone: yes}\n"
        "cluster: {shared: [2024]}\n"
    )
    only = scenario.jobs["a"]
    assert only.argv == ["run", "1e-5", "007", "True", "1.10", "null"]
    assert only.env == {"A": "1e-5", "B": "007", "C": "true", "D": "1.10", "F": "", "G": "no"}
    assert only.options == {"max-restarts": 1, "standalone": True}
    assert scenario.cluster.shared == ["2024"]


def test_short_forms_are_written_out(load):
    scenario = load(
        JOB + "until: step 5\nchecks: {rank_zero_only: a, ports: {allowed: ['80', 1 - 5]}}\naccept: hang\n"
        "faults: [disk-full, restart: , {disk-full: , for: 1m}]\ncluster: {shared: .}\n"
    )
    assert scenario.until.output == "step 5"
    assert [entry.path for entry in scenario.checks["rank_zero_only"].root] == ["a"]
    assert scenario.checks["ports"].allowed == [80, "1-5"]
    assert scenario.accept[0].kind == "hang"
    assert [(f.kind, f.heal_after) for f in scenario.faults] == [
        ("disk-full", None),
        ("restart", None),
        ("disk-full", 60),
    ]


def test_commands_may_continue_lines_and_quote_operators(load):
    scenario = load("jobs:\n  a:\n    command: |\n      sh -c 'a && b' \\\n        '|'\n")
    assert scenario.jobs["a"].argv == ["sh", "-c", "a && b", "|"]


def test_merged_anchors_and_default_launchers(load):
    text = "jobs:\n  db: &db {command: x, background: true}\n  a: {<<: *db, background: false, after: db}\n"
    assert [job.launcher for job in load(text).jobs.values()] == ["per-node", "torchrun"]
    assert [job.launcher for job in load(text + "warm: yes").jobs.values()] == ["per-node", "env"]


def test_only_the_cells_need_to_be_complete(load):
    scenario = load("jobs: {a: {}}\nfaults: [kill: {rank: 3}]\nmatrix: {cluster.nodes: [4, 8], jobs.a.command: [x, y]}")
    assert scenario.jobs["a"].command == "x"


def test_paths_are_resolved_and_a_stored_scenario_outlives_them(tmp_path):
    real = tmp_path / "é, a: b"
    real.mkdir()
    (tmp_path / "link").symlink_to(real)
    document = {"project": "link", "cluster": {"build": "."}, "jobs": {"a": {"command": "x"}}}
    scenario = load_scenario(document, base=tmp_path)
    assert scenario.project == scenario.cluster.build == str(real.resolve())
    assert document["project"] == "link"
    (tmp_path / "scenario.yaml").write_text(dump_scenario(scenario), encoding="utf-8")
    real.rmdir()
    assert load_stored(tmp_path / "scenario.yaml") == scenario


def test_scenarios_are_found_by_file_folder_and_bundled_name(tmp_path, monkeypatch):
    files = [tmp_path / "bundled/scenarios" / name for name in ("ddp/scenario.yaml", "g/key.scenario.yaml")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text(JOB)
    monkeypatch.setattr(bundled, "_PACKAGE", tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ddp").mkdir()
    assert bundled.bundled_names() == ["ddp", "g/key"]
    assert [find_scenario("ddp"), find_scenario("g/key")] == files
    assert find_scenario(files[0]) == find_scenario(files[0].parent) == files[0]
    with pytest.raises(ScenarioError, match="did you mean 'ddp'"):
        find_scenario("dpp")
    with pytest.raises(ScenarioError, match=r"name one of key\.scenario\.yaml"):
        find_scenario(files[1].parent)


def find_scenario(name):
    return loader.find_scenario(name, Caller.now())


def test_a_launcher_that_derives_settings_sees_the_overrides_and_yields_to_them(tmp_path, monkeypatch):
    def shape(document, project, home):
        assert (document["jobs"]["main"]["command"], project) == ("x", tmp_path.resolve())
        return Overrides({"cluster.nodes": 5, "jobs.main.ranks_per_node": 3})

    monkeypatch.setattr(EnvLauncher, "traits", LauncherTraits(derive_settings=shape))
    scenario = load_scenario(None, Overrides.from_options(command="x", nodes=1), base=tmp_path)
    assert scenario.ranks_by_node("main") == {"node0": 3}
