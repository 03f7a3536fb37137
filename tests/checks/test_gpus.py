import pytest
from distlab.checks.failure.missing_gpu import gpu_gap, idle_for_want_of_gpu
from distlab.history.records import from_record
from distlab.protocol import events
from support.forked_ranks import case_names, run_cases
from support.histories import HistoryBuilder, stack

FLAG = "--gpus simulated"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return run_cases("without_gpus.py", tmp_path_factory)


def excuse_for(ranks):
    (rank,) = ranks
    run = HistoryBuilder()
    for record in rank.events:
        run.add(from_record({**record, "process": run.processes[0]}))
    kind, _, message = rank.error.partition(": ")
    run.by(0, events.Raised, type=kind, message=message, stack=rank.stack)
    return gpu_gap(run.finish("failed"), "train", [rank.error])


def asked(call="torch.cuda.is_available()", **run):
    builder = HistoryBuilder(**run)
    builder.by(0, events.GpuWanted, call=call, stack=stack(7))
    return builder


@pytest.mark.parametrize("name", [name for name in case_names("without_gpus.py") if name.startswith("wants")])
def test_a_real_failure_for_want_of_a_gpu_is_excused(cases, name):
    assert [event["event"] for event in cases[name][0].events] == ["gpu-wanted"]
    assert FLAG in excuse_for(cases[name])


def test_a_bug_right_after_falling_back_to_the_cpu_is_not_excused(cases):
    (event,) = cases["falls_back"][0].events
    assert (event["call"], event["stack"][-1][2]) == ("torch.cuda.is_available()", "case_falls_back")
    assert excuse_for(cases["falls_back"]) is None


@pytest.mark.parametrize("name", ["never_asks", "compiled_question"])
def test_watching_changes_nothing_and_ignores_torchs_own_questions(cases, name):
    (rank,) = cases[name]
    assert rank.error is None, rank.traceback
    assert rank.events == []


@pytest.mark.parametrize(
    "errors",
    [
        ["loading data", "This example needs 2 GPUs"],
        ["Unable to locate sufficient 2 gpus to run this example.\nExiting.\n"],
        ["RuntimeError: CUDA is not available"],
        ["SystemExit: no GPU found"],
        ["AssertionError: Training currently requires at least one GPU."],
        ["lightning.fabric.utilities.exceptions.MisconfigurationException: No supported gpu backend found!"],
        ["MisconfigurationException: You requested gpu: [0, 1]\n But your machine only has: []"],
        ["SetupError: could not start", "AssertionError: Torch not compiled with CUDA enabled"],
    ],
)
def test_words_that_ask_for_a_gpu_are_an_excuse(errors):
    assert FLAG in gpu_gap(asked().history, "train", errors)
    assert gpu_gap(asked(gpus="real").history, "train", errors) is None


@pytest.mark.parametrize(
    "errors",
    [
        [],
        ["ZeroDivisionError: integer modulo by zero"],
        ["AttributeError: 'Namespace' object has no attribute 'gpu'"],
        ["ValueError: the config needs batch_per_gpu"],
        ["ValueError: need at least 2 samples per GPU"],
        ["ValueError: the batch size for each GPU is required"],
        ["RuntimeError: not enough GPU memory was set in the config"],
        ["CUDA is not available", "config.yaml is missing"],
        ["No GPU found, using the CPU"],
        ["GPU available: False, used: False"],
        ["UserWarning: CUDA initialization: Found no NVIDIA driver on your system.", "KeyError: 'loss'"],
        ['  File "train.py", line 9\n    x = f("needs a gpu")\nValueError: bad shape'],
    ],
)
def test_an_ordinary_bug_is_no_excuse(errors):
    assert gpu_gap(asked().history, "train", errors) is None


def test_a_world_sized_by_the_gpu_count_is_an_excuse():
    run = asked("torch.cuda.device_count()")
    assert gpu_gap(run.history, "train", ["RuntimeError: store timed out"]) is None
    run.by(0, events.Joining, rank=0, world=0)
    assert "device_count() at train.py:7 gave 0" in gpu_gap(run.history, "train", ["RuntimeError: store timed out"])
    assert gpu_gap(run.history, "other", ["RuntimeError: store timed out"]) is None


def test_a_feature_that_is_not_simulated_excuses_only_the_failure_that_it_caused():
    run = HistoryBuilder(gpus="simulated")
    run.by(0, events.NotSimulated, feature="CUDA graphs", stack=stack(12))
    refusal = "NotSimulatedError: distlab's simulated GPUs do not imitate CUDA graphs"
    assert "CUDA graphs, at train.py:12" in gpu_gap(run.history, "train", [refusal])
    run.by(0, events.Raised, type="KeyError", message="'loss'", stack=stack(30))
    assert gpu_gap(run.history, "train", ["KeyError: 'loss'"]) is None


def test_a_gap_of_the_simulation_that_raised_elsewhere_is_an_excuse():
    run = HistoryBuilder(gpus="simulated")
    run.by(0, events.NotSimulated, feature="a check of where a tensor is stored", stack=stack(12))
    run.by(0, events.Raised, type="AssertionError", message="", stack=stack(12))
    assert "where a tensor is stored" in gpu_gap(run.history, "train", ["AssertionError"])
    assert "real CUDA device" in gpu_gap(run.history, "train", ["RuntimeError: x must be a CUDA tensor"])


@pytest.mark.parametrize(
    "error",
    [
        "AcceleratorError: CUDA error: invalid device ordinal (cuda:2 on node1)",
        "DistBackendError: ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 1",
        "ValueError: device_id cuda:2 is out of range. Please use a device index less than the number of "
        "accelerators available: 2.",
        "RuntimeError: No CUDA GPUs are available",
    ],
)
def test_mistakes_that_real_gpus_expose_are_not_excused(error):
    assert gpu_gap(HistoryBuilder(gpus="simulated").history, "train", [error]) is None


def test_a_job_that_found_no_gpu_and_left_is_idle():
    assert idle_for_want_of_gpu(HistoryBuilder().finish(), "train") is None
    run = asked()
    reason = idle_for_want_of_gpu(run.history, "train")
    assert FLAG in reason and "train.py:7" in reason and "never joined" in reason
    run.join()
    run.write(0, "/tmp/cache")
    run.write(0, "out", how="mkdir")
    assert "did nothing" in idle_for_want_of_gpu(run.history, "train")


@pytest.mark.parametrize("work", [lambda run: run.collective(1), lambda run: run.write(0, "model.pt")])
def test_a_group_that_worked_on_the_cpu_is_not_idle(work):
    run = asked()
    run.join()
    work(run)
    assert idle_for_want_of_gpu(run.finish(), "train") is None


def test_ranks_without_a_group_are_at_work_only_if_they_need_none():
    several, single = asked(), asked(nodes=1, ranks_per_node=1)
    for run in (several, single):
        run.write(0, "model.pt")
    assert FLAG in idle_for_want_of_gpu(several.history, "train")
    assert idle_for_want_of_gpu(several.history, "train", independent=True) is None
    assert idle_for_want_of_gpu(single.history, "train") is None
    several.by(2, events.Dialled, address="10.0.0.2", port=6379, outcome="connected")
    assert idle_for_want_of_gpu(several.history, "train") is None
