"""A warm start is quick, and only a cold one is what the user's cluster does."""

from distlab import Finding, open_run
from distlab.checks.audit.confirming import comes_and_goes, is_among

ALONE = {"clusters": False}


def test_a_failure_is_confirmed_from_a_cold_start(project):
    run = project.job("barrier()\nassert RANK == 0\nbarrier()", audit=ALONE, warm=True)
    assert run.only("rank-failed", [1]).confirmed
    cold = open_run(run.folder.path).variants["cold"].result
    assert (run.result.warm, cold.warm, cold.verdict) == (True, False, "fail")
    assert "assert RANK == 0" in cold.findings[0].code.lines and cold.findings[0].code == run.result.findings[0].code


def test_a_failure_of_warm_starts_alone_is_not_the_jobs(project):
    run = project.job("barrier()\nassert 'torch' not in sys.modules", audit=ALONE, warm=True)
    assert "a warm run gave rank-failed, and a cold one did not" in run.unknown()
    assert open_run(run.folder.path).judge() == run.result


def test_what_only_a_warm_start_shows_is_told_though_its_check_fails_for_something_else(project):
    body = """
        write("out/always", "x")
        if "torch" in sys.modules:
            with open("out/warm", "w") as file:
                file.write("x")
        barrier()
    """
    run = project.job(body, audit=ALONE, warm=True, shared=["out"])
    assert run.only("write-conflict").path == "out/always"
    (reason,) = [each.reason for each in run.result.not_checked if each.name == "another write-conflict"]
    assert "a cold one did not" in reason and "out/warm" in reason


def test_a_cold_audit_repeats_nothing(project):
    run = project.job("barrier()\nassert RANK == 0\nbarrier()", audit=ALONE)
    assert run.only("rank-failed").confirmed and not run.folder.variants.exists()


def test_the_failure_that_a_race_led_to_comes_and_goes_with_it():
    race = Finding(kind="stale-view", message="", ranks=[2, 3], source="train.py:9", path="out/saved")

    def failure(rank, line, message=""):
        return Finding(kind="rank-failed", message=message, ranks=[rank], source=f"train.py:{line}")

    assert comes_and_goes(race, [race]) and comes_and_goes(failure(3, 9), [race])
    assert comes_and_goes(failure(3, 20, "not found: out/saved/last.pt"), [race])
    assert not comes_and_goes(failure(3, 20), [race]) and not comes_and_goes(failure(0, 9), [race])


def test_of_write_conflicts_only_lost_appends_come_and_go():
    assert comes_and_goes(Finding(kind="write-conflict", message="", what=["lost-appends"]), [])
    assert not comes_and_goes(Finding(kind="write-conflict", message=""), [])


def test_one_bug_does_not_confirm_another_of_its_kind():
    real, fluke, moved = (Finding(kind="metric-mismatch", message="", source=f"train.py:{line}") for line in (1, 2, 3))
    assert is_among(real, [real], [real, fluke])
    assert not is_among(fluke, [real], [real, fluke])
    assert is_among(real, [moved], [real])
