from contextlib import suppress

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario, load_stored
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.conditions import CONDITIONS
from distlab.scenario.model.registry import installed_checks
from hypothesis import given, settings
from hypothesis import strategies as st

TRICKY = [
    "1e-5",
    "007",
    "true",
    "no",
    "null",
    "~",
    "",
    " a ",
    "a: b",
    "*x",
    "<<",
    "\u201cq\u201d",
    "a\u00a0b",
    "\ufffd",
    "\t\r\n",
]
TEXT = st.sampled_from(TRICKY) | st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]), max_size=8)
NAME = TEXT.filter(str.strip)
SECONDS = st.floats(0.001, 1e20) | st.sampled_from(["5m", "1h30m"])


def some(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def few(items):
    return st.lists(items, max_size=3)


TRIGGER = some({"output": st.just(r"step \d+ 'a'")}, rank=st.just(0)) | some({"file": NAME}) | some({"after": SECONDS})
TRIGGER |= some({"step": st.integers(1, 1000)}, rank=st.just(0))
FAULTS = [
    {"kill": {"rank": 0}},
    {"disk-full": None},
    {"delay": {"ms": 5}},
    {"partition": [["node0"], ["node1"]]},
]
FAULT = st.builds(dict.__or__, st.sampled_from(FAULTS), some(when=TRIGGER, **{"for": SECONDS}))
JOB = some(
    {"command": st.just("python 'a b.py'") | few(TEXT).map(lambda rest: ["python", *rest])},
    launcher=st.sampled_from(["torchrun", "env", "slurm"]),
    env=st.dictionaries(st.sampled_from(["A", "1", "null"]), TEXT | st.integers() | st.none()),
    options=st.dictionaries(TEXT, TEXT | st.booleans() | st.floats(-1e30, 1e30), max_size=2),
    ranks_per_node=st.integers(1, 4),
    until=TRIGGER,
)
METRIC = some(
    {
        "published": some({"json": NAME}, key=NAME),
        "equals": st.sampled_from([0.5, "single_process", {"mean": {"recorded": "1"}}]),
    }
)
DOCUMENT = some(
    {"jobs": st.dictionaries(st.sampled_from(["a", "007", "é"]), JOB, min_size=1, max_size=2)},
    cluster=some(
        nodes=st.integers(2, 1024),
        conditions=few(st.sampled_from([*CONDITIONS, {"firewall": [1, "5-9"]}, {"clock-skew": {"seconds": -3}}])),
        gpus=st.sampled_from(["none", 2]),
        build=st.just("."),
    ),
    checks=some(rank_zero_only=few(NAME), metrics=few(METRIC), replicas=st.booleans()),
    faults=few(FAULT),
    accept=few(some({"kind": st.sampled_from(list(installed_checks().kinds))}, reason=TEXT)),
    expect=few(st.sampled_from(list(installed_checks().kinds))),
    matrix=some(warm=st.just([True, False]), **{"jobs.*.env.B": st.just(["1e-5", 7, None])}),
    warm=st.booleans() | st.just(["torch"]),
    timeout=SECONDS,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(DOCUMENT, st.booleans())
def test_a_dump_loads_back_equal(tmp_path_factory, document, brief):
    folder = tmp_path_factory.getbasetemp()
    scenario = load_scenario(document, base=folder.parent)
    file = folder / "dumped.yaml"
    file.write_text(dump_scenario(scenario, brief=brief, relative_to=folder if brief else None), "utf-8")
    assert (load_scenario if brief else load_stored)(file) == scenario


def test_a_brief_dump_holds_only_what_was_chosen(tmp_path):
    scenario = load_scenario({"cluster": {"nodes": 3}, "jobs": {"a": {"command": "x"}}}, base=tmp_path)
    assert (
        dump_scenario(scenario, brief=True, relative_to=tmp_path)
        == "cluster:\n  nodes: 3\njobs:\n  a:\n    command: x\n"
    )
    assert "launcher: torchrun" in dump_scenario(scenario)


KEYS = [
    "jobs",
    "a",
    "command",
    "env",
    "cluster",
    "nodes",
    "conditions",
    "nat",
    "faults",
    "kill",
    "when",
    "matrix",
    "checks",
    "metrics",
    "equals",
    "project",
]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from([*KEYS, "", "a\0", "a.0"]),
    lambda inner: few(inner) | st.dictionaries(st.sampled_from([*KEYS, "jobs.a", "faults.0"]), inner, max_size=3),
    max_leaves=6,
)
PLACES = [
    "jobs",
    "jobs.a",
    "jobs.a.env",
    "jobs.a.command",
    "jobs.a.ready",
    "cluster",
    "cluster.conditions",
    "cluster.shared",
    "project",
    "faults",
    "matrix",
    "matrix.cluster",
    "matrix.jobs",
    "matrix.project",
    "checks.metrics",
    "checks.ports.allowed",
    "accept",
    "until",
    "warm",
    "format",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(PLACES), JUNK)
def test_any_value_anywhere_is_refused_or_read_for_good(place, junk):
    scenario = None
    with suppress(ScenarioError):
        scenario = load_scenario({"jobs": {"a": {"command": "x"}}}, Overrides({place: junk}))
    assert scenario is None or load_scenario(scenario) == scenario
