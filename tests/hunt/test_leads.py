"""What a hunt makes of notes, of a job that leaves at once, and of a budget that runs out."""

import io

import pytest
from distlab.cli.hunt_display import print_summary
from distlab.history.result import Note
from distlab.hunt.deeds import deeds_of, refusal
from distlab.hunt.plan import Scope, make_plan
from distlab.hunt.search import Search
from distlab.trials.leads import leads_of
from distlab.trials.space import Space
from distlab.trials.trial import Trial
from rich.console import Console
from support.histories import HistoryBuilder
from support.hunts import Model


@pytest.mark.parametrize(
    ("message", "first"),
    [
        ("test that with --condition shared-disk", "2 nodes of 3 ranks, with shared-disk"),
        ("pass --shared out.", "2 nodes of 3 ranks, with shared-disk"),
        ("try --condition 'slow-disk: {rank: 1}'", "2 nodes of 3 ranks, with slow-disk (rank 1)"),
        ("try --condition unheard-of", "2 nodes of 1 rank"),
        ("attempt 0 was restarted", "2 nodes of 1 rank"),
    ],
)
def test_what_a_note_suggests_is_tried_first(message, first):
    given = Trial((3, 3))
    leads = leads_of(HistoryBuilder().finish(), given, [Note(kind="any", message=message)])
    assert str(make_plan(given, leads, Scope(), can_reshape=True).trials[1]) == first


@pytest.mark.parametrize(
    ("lines", "saves", "how", "is_refusal"),
    [
        (["start", "bitte zwei Ränge"], False, "finished", True),
        (["start", "bitte zwei Ränge"], False, "failed", False),
        (["start"], False, "finished", False),
        (["start", "step 1", "step 2", "step 3", "not saved"], False, "finished", False),
        (["start", "step 1", "step 2", "step 3", "one more thing"], True, "finished", False),
    ],
)
def test_a_refusal_is_something_new_to_say_and_no_work_done(tmp_path, lines, saves, how, is_refusal):
    def deeds(lines, saves, how):
        run = HistoryBuilder()
        run.join()
        if saves:
            run.write(0, "model.pt")
        (tmp_path / "train.rank0.log").write_text("\n".join(lines), encoding="utf-8")
        return deeds_of(run.finish(how), tmp_path)

    usual = deeds(["start", *(f"step {step}" for step in range(9))], True, "finished")
    assert bool(refusal(deeds(lines, saves, how), usual, ranks=3)) == is_refusal


@pytest.mark.parametrize(("budget", "heading"), [(3, "INCOMPLETE"), (100, "PASS")])
def test_a_search_that_the_budget_cut_short_is_not_headed_pass(tmp_path, budget, heading):
    outcome = Search(Space(HistoryBuilder().scenario), Model([], budget=budget), Scope()).run()
    print_summary(outcome, tmp_path, Console(file=(text := io.StringIO())))
    assert (text.getvalue().split()[0], outcome.verdict) == (heading, "pass")
