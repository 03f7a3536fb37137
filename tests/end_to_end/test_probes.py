"""What a check's probe sends reaches its judge whole, or the check knows that it did not."""

import sys

import pytest
from distlab import (
    Check,
    Finding,
    FindingKind,
    Outcome,
    Probe,
    ProcessEvent,
    after_call,
    emit,
    emit_data,
    open_run,
    when_imported,
)
from distlab.execution import bulk_data, recorder
from distlab.protocol.events import EvidenceLost, Probed
from support.images import python_image
from support.plugins import installed


class Numbers(ProcessEvent):
    values: list


class Undeclared(ProcessEvent):
    pass


def check_with(probe, **attributes):
    """It fails on a negative number, and its summary says what it got."""

    class Sample(Check):
        name = "sample"
        kinds = (FindingKind("negative"),)
        events = (Numbers,)

        def observe(self, settings):
            return [probe]

        def judge(self, settings, runs):
            values = [value for event in runs.main.history.of(Numbers) for value in event.values]
            sizes = {actor.rank: len(data) for actor, data in runs.main.data("blob")}
            findings = [Finding(kind="negative", message="below 0")] * any(value < 0 for value in values)
            return Outcome(findings, summary=f"{len(values)} numbers, sum {sum(values)}, data {sorted(sizes.items())}")

    return type("Sample", (Sample,), attributes)


def run_with(project, probe, body="barrier()", attributes=None, **options):
    with installed(check_with(probe, **attributes or {})):
        run = project.job(body, **{"check": ["sample"], **options})
        assert open_run(run.folder.path).judge().checks == run.result.checks
    return run


def only_unknown(run):
    """Why the sample check is unknown, given that the job and every other check passed."""
    assert {check.name for check in run.result.checks if check.verdict != "pass"} == {"sample"}, repr(run)
    return run.unknown()


def send_numbers(count, times=1, first=0):
    for _ in range(times):
        emit(Numbers(values=list(range(first, first + count))))


def send_data(megabytes):
    for _ in range(megabytes):
        emit_data("blob", bytes(1 << 20))


def test_an_event_larger_than_a_datagram_arrives_and_leaks_no_descriptor(cold_and_warm):
    body = """
        import distlab
        class Numbers(distlab.ProcessEvent):
            values: list
        before = len(os.listdir("/proc/self/fd"))
        distlab.emit(Numbers(values=list(range(60_000))))
        tell(leaked=len(os.listdir("/proc/self/fd")) - before)
        barrier()
    """
    run = run_with(cold_and_warm, Probe(send_numbers, count=300_000), body).assert_clean()
    assert run.result.check("sample").summary.startswith("720000 numbers, sum 93599640000,")
    assert run.facts(0) == {"leaked": 0}


def test_the_history_says_which_probes_ran_in_each_process(project):
    run = run_with(project, Probe(send_numbers, count=1))
    assert [{"exceptions", "sample/send_numbers"} <= set(event.probes) for event in run.events(Probed)] == [True] * 2


@pytest.mark.needs("docker")
def test_a_probe_runs_in_an_image_that_lacks_its_package(project):
    project.runtime = "docker"
    run = run_with(project, Probe(send_numbers, count=3), image=python_image())
    assert run.assert_clean().result.check("sample").summary.startswith("6 numbers, sum 6,")


def test_a_probe_may_be_a_module(project, tmp_path, monkeypatch):
    source = "from distlab import emit_data\n\ndef install(size):\n    emit_data('blob', bytes(size))\n"
    (tmp_path / "own_probe.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    run = run_with(project, Probe(__import__("own_probe"), size=7)).assert_clean()
    assert run.result.check("sample").summary.endswith("data [(0, 7), (1, 7)]")


def test_bulk_data_goes_to_files_and_not_into_the_history(project, monkeypatch):
    run = run_with(project, Probe(send_data, megabytes=20)).assert_clean()
    assert run.result.check("sample").summary.endswith(f"data [(0, {20 << 20}), (1, {20 << 20})]")
    assert run.folder.history_file.stat().st_size < 20_000
    monkeypatch.setattr(bulk_data, "MAX_DATA_BYTES", 1 << 20)
    assert "more data than the limit" in only_unknown(run_with(project, Probe(send_data, megabytes=1), skip=["data"]))


def test_a_flood_of_a_checks_events_makes_that_check_alone_unknown(project, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_EVENTS", 100)
    monkeypatch.setattr(recorder, "EVENTS_OF_ANY_KIND", 50)
    flood, body = Probe(send_numbers, count=1, times=200, first=-1), "write(f'out/{RANK}')\nbarrier()"
    assert "not every numbers was kept" in only_unknown(run_with(project, flood, body))
    run_with(project, flood, body, {"findings_outlast_losses": True}).only("negative")


def raise_at_start():
    raise OSError("no start")


def exit_at_start():
    sys.exit(3)


def patch_a_name_that_is_gone():
    when_imported("json", lambda json: after_call(json, "_private", print))


def raise_in_a_hook():
    when_imported("json", lambda json: after_call(json, "dumps", lambda *args, **kwargs: 1 / 0))


def send_what_marshal_refuses():
    emit(Numbers(values=[sys]))


def send_what_json_refuses():
    emit(Numbers(values=[{1, 2}]))


@pytest.mark.parametrize(
    ("probe", "told"),
    [
        (
            raise_at_start,
            f"failed in raise_at_start, line {raise_at_start.__code__.co_firstlineno + 1} (OSError: no start)",
        ),
        (patch_a_name_that_is_gone, "has no attribute '_private'"),
        (exit_at_start, "it called exit(3)"),
        (raise_in_a_hook, "ZeroDivisionError"),
        (send_what_marshal_refuses, "not a plain number"),
        (send_what_json_refuses, "not a plain number"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_probe_that_fails_costs_its_check_and_never_the_job(project, probe, told):
    run = run_with(project, Probe(probe), "tell(ran=True)\nbarrier()")
    assert told in only_unknown(run) and run.facts(1) == {"ran": True}


def send_these(values):
    emit(Numbers(values=values))


def test_a_probes_settings_may_be_larger_than_a_variable(project):
    run = run_with(project, Probe(send_these, values=[1] * 100_000)).assert_clean()
    assert run.result.check("sample").summary.startswith("200000 numbers")


def send_undeclared():
    emit(Undeclared())


def test_an_event_that_no_check_declared_is_not_dropped_in_silence(project):
    run = run_with(project, Probe(send_undeclared))
    assert "no one declared the kind 'undeclared'" in only_unknown(run)
    assert [loss.evidence for loss in run.events(EvidenceLost)] == [["undeclared"]]


def test_ranks_that_ran_without_the_probe_are_not_taken_for_checked(project):
    project.write("start.sh", 'if [ "$RANK" = 1 ]; then exec python -E job.py; fi; exec python job.py')
    run = run_with(project, Probe(send_numbers, count=1), command="sh start.sh")
    assert "rank 1 ran without the probe sample/send_numbers" in only_unknown(run)


def test_nor_are_they_if_the_lab_stopped_them(project):
    body = "barrier()\ntime.sleep(1.2)\nprint('enough', flush=True)\ntime.sleep(60)"
    project.write("start.sh", 'if [ "$RANK" = 1 ]; then exec python -E job.py; fi; exec python job.py')
    run = run_with(project, Probe(send_numbers, count=1), body, command="sh start.sh", until="enough")
    assert "rank 1 ran without the probe" in only_unknown(run)


def test_a_default_check_with_nothing_to_look_at_is_no_part_of_the_verdict(project):
    options = {"attributes": {"is_default": True}, "command": "true", "independent": True}
    run = run_with(project, Probe(send_numbers, count=1), check=None, **options).assert_clean()
    assert run.result.not_checked[-1].name == "sample" and "and sample were not checked" in repr(run)
    assert "ran no Python" in only_unknown(run_with(project, Probe(send_numbers, count=1), **options))


BROKEN_LIBRARIES = {
    "torch.multiprocessing.spawn": "run",
    "torch.distributed.launcher.api": "run",
    "torch.distributed.distributed_c10d": "run",
    "torch": "replicas",
}


@pytest.mark.parametrize(("module", "check"), BROKEN_LIBRARIES.items())
def test_a_library_without_the_names_that_the_lab_patches_still_imports(project, module, check):
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        project.write(f"{'/'.join(parts[:end])}/__init__.py", "")
    run = project.job(f"import {module}\ntell(ran=True)\nbarrier()", replicas=True)
    assert "AttributeError" in run.unknown() and run.facts(0) == {"ran": True}
    assert "probe-failed" in run.result.check(check).reason_codes
    assert run.result.check("files").verdict == "pass"
