"""What the lab does with any check: its settings, its variants, its evidence and its mistakes."""

import json
import os
import subprocess
import sys
import urllib.parse
from functools import cache, partial

import distlab
import pytest
from distlab import Check, Finding, FindingKind, Outcome, Probe, ProcessEvent, Run, Runs, ScenarioError, load_scenario
from distlab.checks.judging import judge
from distlab.checks.planning import active_checks, plan_observations, wanted_variants
from distlab.checks.probe_source import package
from distlab.protocol import events
from distlab.scenario.loading.dumping import dump_scenario
from pydantic import BaseModel
from support.histories import HistoryBuilder, judge_history, with_checks
from support.plugins import installed


class Mine(Check):
    name = "mine"
    kinds = (FindingKind("my-kind"),)

    class Settings(BaseModel):
        limit: int = 3

    def judge(self, settings, runs):
        return Outcome(summary=f"limit {settings.limit}")


def mine(**attributes):
    return type("Mine", (Mine,), attributes)


def finished(**settings):
    run = HistoryBuilder(**settings)
    run.join()
    run.finish()
    return run


def load(checks=None, **options):
    return load_scenario({"jobs": {"main": {"command": "x"}}, "checks": checks}, **options)


@pytest.mark.parametrize(
    ("checks", "options", "limit"),
    [
        (None, {}, None),
        ({"mine": True}, {}, 3),
        ({"mine": "yes"}, {}, 3),
        ({"mine": {}}, {}, 3),
        ({"mine": {"limit": 5}}, {}, 5),
        ({"mine": {"limit": 5}}, {"check": "mine"}, 5),
        ({"mine": {"limit": 5}}, {"skip": ["mine"]}, None),
        ({"mine": True}, {"set": ["checks.mine.limit=7"]}, 7),
        ({"mine": False}, {"check": ["mine"]}, 3),
    ],
)
def test_settings_are_read_and_survive_the_run_folder(tmp_path, checks, options, limit):
    with installed(Mine):
        scenario = load(checks, **options)
        assert getattr(Mine().settings_in(scenario), "limit", None) == limit
        (tmp_path / "scenario.yaml").write_text(dump_scenario(scenario))
        assert load_scenario(tmp_path).checks == scenario.checks


@pytest.mark.parametrize(
    ("checks", "options", "told"),
    [
        ({"mine": {"limit": "many"}}, {}, "checks.mine.limit: expected a whole number"),
        ({"mine": {"limt": 1}}, {}, "did you mean 'limit'"),
        ({"mine": 4}, {}, "checks.mine: expected a map"),
        ({"nine": True}, {}, "did you mean 'mine'"),
        ({"run": False}, {}, "checks.run: this check is not chosen"),
        ({"metrics": True}, {}, "checks.metrics: expected a list"),
        (None, {"check": "replica"}, "unknown check 'replica'; did you mean 'replicas'"),
        (None, {"check": "mine", "skip": "mine"}, "both asked for and skipped"),
    ],
)
def test_bad_settings_are_refused_by_name(checks, options, told):
    with installed(Mine), pytest.raises(ScenarioError, match=told):
        load(checks, **options)


def test_a_default_check_can_be_skipped():
    run = finished()
    assert [each.name for each in judge_history(with_checks(run.scenario, files=False), run.history).checks] == [
        "run",
        "ports",
    ]


class Joined(ProcessEvent):
    pass


class Clashing(ProcessEvent):
    event: str


@pytest.mark.parametrize(
    ("check", "told"),
    [
        (mine(name="files"), "another check has that name"),
        (mine(name="my check"), "one word"),
        (mine(kinds=("my-kind",)), "tuple of distlab.FindingKind"),
        (mine(Settings=dict), "pydantic model"),
        (mine(events=(Joined,)), "Joined is taken"),
        (mine(events=(Clashing,)), "field named event"),
        (type("Unfinished", (Check,), {"name": "unfinished"}), "abstract"),
    ],
)
def test_a_check_that_cannot_live_beside_the_others_is_refused(check, told):
    with pytest.raises(TypeError, match=told), installed(check):
        pass


@pytest.mark.parametrize(
    ("judging", "told"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: None, "returns an Outcome"),
        (lambda *_: Outcome([Finding(kind="hang", message="")]), "its `kinds` lack 'hang'"),
        (lambda *_: Outcome(["wrong"]), "`findings` holds a Finding each, and not 'wrong'"),
        (lambda *_: Outcome(notes=["wrong"]), "`notes` holds a Note each"),
        (lambda *_: Outcome(summary=3), "`summary` is text"),
    ],
)
def test_a_check_that_crashes_is_unknown_and_the_others_stand(judging, told):
    run = finished()
    with installed(mine(judge=judging)):
        result = judge_history(with_checks(run.scenario, mine=True), run.history)
    assert [each.name for each in result.checks if each.verdict != "pass"] == ["mine"]
    assert told in result.check("mine").reason and result.check("mine").reason_codes == ["crashed"]


@pytest.mark.parametrize("unknown", ["too few", ("too few",), ["too few"]])
def test_an_outcome_may_hold_one_value_or_a_tuple_for_a_list(unknown):
    run = finished()
    with installed(mine(judge=lambda *_: Outcome(findings=(), unknown=unknown))):
        assert judge_history(with_checks(run.scenario, mine=True), run.history).reasons == ["too few"]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (partial(distlab.with_job, job="other"), "no job named 'other'; the jobs are main"),
        (partial(distlab.on_one_rank, job="other"), "no job named 'other'"),
        (partial(distlab.with_job, env={"A": [1]}), "with_job: env"),
        *((partial(distlab.reshaped, ranks_per_node=shape), "for each node") for shape in ([], [0], 2, "22")),
    ],
)
def test_a_variant_that_makes_no_sense_is_refused_where_it_is_made(change, told):
    with pytest.raises(ScenarioError, match=told):
        change(load())


def test_a_variants_variable_may_be_a_number():
    assert distlab.with_job(load(), env={"SEED": 3}).jobs["main"].env == {"SEED": "3"}


def test_a_new_default_check_leaves_the_verdict_of_an_old_run_alone():
    class Seen(ProcessEvent):
        pass

    run = finished()
    with installed(mine(is_default=True, events=(Seen,))):
        result = judge_history(run.scenario, run.history)
        assert (result.verdict, result.not_checked[-1].name) == ("pass", "mine")
        asked = judge_history(with_checks(run.scenario, mine=True), run.history)
        assert (asked.verdict, asked.check("mine").reason_codes) == ("unknown", ["not-recorded"])


@pytest.mark.parametrize(
    ("lost", "unknown"),
    [
        ("file-read", ["files"]),
        ("file-changed", ["files", "rank_zero_only"]),
        ("recorded", ["metrics"]),
        ("bound", ["ports"]),
        ("collective", []),
        ("dialled", []),
    ],
)
def test_lost_evidence_makes_just_the_checks_that_need_it_unknown(lost, unknown):
    run = HistoryBuilder()
    run.join()
    run.write(0, "a.pt")
    run.by(0, events.Recorded, name="loss", value=1)
    run.add(events.EvidenceLost(evidence=[lost], cause="limit", detail="too many"))
    metrics = [{"published": {"recorded": "loss"}, "equals": 1}]
    scenario = with_checks(run.scenario, rank_zero_only="a.pt", metrics=metrics, ports={"allowed": []})
    result = judge_history(scenario, run.finish())
    assert {each.name: each.reason for each in result.checks if each.verdict != "pass"} == dict.fromkeys(
        unknown, "too many"
    )


def test_evidence_that_a_variant_lost_counts_against_the_check_that_asked_for_it():
    main, variant = finished(), finished()
    main.add(events.VariantRun(check="mine", name="other"))
    variant.add(events.EvidenceLost(evidence=["recorded"], cause="limit", detail="too many"))
    with installed(mine(needs=lambda *_: [events.Recorded])):
        scenario = with_checks(main.scenario, mine=True)
        result = judge(Runs(Run(scenario, main.history), {"other": Run(scenario, variant.history)}))
    assert result.reasons == ["in the run other, too many"]


@pytest.mark.parametrize(
    ("variants", "told"),
    [
        (lambda scenario: {"../up": scenario}, "name is that of a folder"),
        (lambda scenario: {f"run{number}": scenario for number in range(101)}, "more than 100"),
        (lambda scenario: {"taken": distlab.on_one_rank(scenario)}, "another check has a different variant"),
    ],
)
def test_a_variant_that_cannot_be_run_is_refused(variants, told):
    main = finished()
    with installed(mine(variants=lambda _, settings, runs: variants(runs.main.scenario))):
        run = Run(with_checks(main.scenario, mine=True), main.history)
        with pytest.raises(ValueError, match=told):
            wanted_variants(list(active_checks(run.scenario))[-1], Runs(run, {"taken": run}), [])


LIMITS = {"low": 1, "names": ["a"]}
A_MODEL = Mine.Settings()


class Sized(ProcessEvent):
    size: int
    unit: str = "bytes"


def helper():
    return Sized(size=partial(len, os.sep)() + LIMITS["low"])


def uses_much(into):
    into.append(helper())


@cache
def quote(text, limits=LIMITS):
    return urllib.parse.quote(text * limits["low"])


def uses_a_submodule_a_decorator_and_a_default():
    print(quote("a b"))


def test_a_probes_function_runs_in_a_python_that_has_imported_nothing():
    source = package(Probe(uses_a_submodule_a_decorator_and_a_default)).source
    assert subprocess.check_output([sys.executable, "-ISc", f"{source}install()"], text=True) == "a%20b\n"


def uses_an_object():
    print(A_MODEL)


def test_a_probes_function_takes_along_what_it_uses():
    in_a_node, got = {"__name__": "probe"}, []
    exec(package(Probe(uses_much)).source, in_a_node)
    in_a_node["install"](got)
    assert (got[0].TAG, got[0].fields()) == ("sized", helper().fields())
    assert in_a_node["helper"].__code__.co_firstlineno == helper.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("probe", "told"),
    [
        (lambda: Probe(uses_an_object), "uses A_MODEL, which cannot be copied"),
        (lambda: Probe(lambda: None), "defined with `def`"),
        (lambda: Probe(uses_much, into=json), "not JSON serializable"),
        (lambda: uses_much, "returns probes"),
    ],
)
def test_a_probe_that_could_not_run_in_a_node_is_named_before_the_run(probe, told):
    with installed(mine(observe=lambda *_: [probe()])):
        _, (trouble,) = plan_observations(load({"mine": True}))
    assert trouble.check == "mine" and told in trouble.reason
