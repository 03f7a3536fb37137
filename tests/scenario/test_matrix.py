import math
import re

import pytest
from distlab.base.errors import ScenarioError
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.matrix import Cell, cells, select_cell
from hypothesis import given, settings
from hypothesis import strategies as st


def matrix(axes, **job):
    return load_scenario({"jobs": {"a": {"command": "x", **job}}, "matrix": axes})


def test_no_matrix_is_one_nameless_cell():
    scenario = matrix({})
    assert cells(scenario) == [Cell("", {}, scenario)]


def test_cells_are_named_by_their_values_and_selected_by_name_or_index():
    made = cells(matrix({"cluster.nodes": [2, 4], "cluster.conditions": [None, [{"busy-ports": [80]}]]}))
    assert [cell.name for cell in made][::3] == [
        "nodes-2_conditions-none",
        "nodes-4_conditions-busy-ports-80",
    ]
    assert select_cell(made, "nodes-4_conditions-none") is select_cell(made, "2") is select_cell(made, 2) is made[2]
    with pytest.raises(ScenarioError, match="did you mean 'nodes-4_conditions-none'"):
        select_cell(made, "nodes-4_condition-none")
    with pytest.raises(ScenarioError, match="from 0 to 3"):
        select_cell(made, 4)


@pytest.mark.parametrize("brief", [False, True])
@pytest.mark.parametrize(
    ("job", "launchers"), [({}, ["torchrun", "env"]), ({"launcher": "torchrun"}, ["torchrun"] * 2)]
)
def test_only_a_default_launcher_follows_a_warm_axis_even_after_a_dump(tmp_path, job, launchers, brief):
    scenario = matrix({"warm": [False, True]}, **job)
    (tmp_path / "scenario.yaml").write_text(dump_scenario(scenario, brief=brief))
    for each in (scenario, load_scenario(tmp_path)):
        assert [cell.scenario.jobs["a"].launcher for cell in cells(each)] == launchers


def test_axes_read_like_the_keys_they_set(tmp_path):
    (tmp_path / "v1").mkdir()
    text = "jobs: {a: {command: x}}\nmatrix: {jobs.*.env.LR: [1e-5, 0.10, null], project: [v1]}"
    (tmp_path / "scenario.yaml").write_text(text)
    made = [cell.scenario for cell in cells(load_scenario(tmp_path))]
    assert [scenario.jobs["a"].env for scenario in made] == [{"LR": "1e-5"}, {"LR": "0.10"}, {}]
    assert made[0].project == str(tmp_path.resolve() / "v1")


WORDS = st.text("aA-_/. é:", max_size=4) | st.just("long " * 30)
VALUES = st.none() | WORDS | st.integers(2, 9) | st.lists(WORDS, max_size=2) | st.dictionaries(WORDS, WORDS, max_size=2)
AXES = st.dictionaries(
    st.sampled_from("xXyz"), st.lists(VALUES, min_size=1, max_size=4, unique_by=str), min_size=1, max_size=3
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(AXES)
def test_every_combination_is_one_cell_with_a_safe_and_stable_name(axes):
    made = cells(matrix({f"jobs.a.options.{key}": values for key, values in axes.items()}))
    assert len({cell.name.lower() for cell in made}) == math.prod(map(len, axes.values()))
    for cell in made:
        assert re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}", cell.name)
        assert cell.scenario.matrix == {}
        assert cell.scenario.jobs["a"].options == {axis[-1]: value for axis, value in cell.values.items()}
    reordered = cells(matrix({f"jobs.a.options.{key}": values[::-1] for key, values in axes.items()}))
    assert reordered == made[::-1]
