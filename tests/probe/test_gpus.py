import subprocess
import sys

import pytest
from support.forked_ranks import case_names, run_cases

CORRECT = [name for name in case_names("simulated_gpus.py") if not name.startswith(("duplicate", "refused"))]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return run_cases("simulated_gpus.py", tmp_path_factory)


def assert_ran_cleanly(ranks, allowed=()):
    assert ranks
    for rank in ranks:
        assert rank.error is None, rank.traceback
        assert [each for each in rank.events if each["event"] not in allowed] == []


@pytest.mark.parametrize("name", CORRECT)
def test_code_written_for_gpus_behaves_as_on_them(cases, name):
    assert_ran_cleanly(cases[name])


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", case_names("simulated_nccl.py"))
def test_nccl_gives_its_own_results_and_errors(tmp_path_factory, name):
    assert_ran_cleanly(run_cases("simulated_nccl.py", tmp_path_factory)[name])


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", case_names("simulated_attention.py"))
def test_attention_kernels_give_what_plain_attention_does(tmp_path_factory, name):
    assert_ran_cleanly(run_cases("simulated_attention.py", tmp_path_factory)[name])


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", case_names("simulated_offloading.py"))
def test_what_fsdp_moves_to_the_cpu_is_intact(tmp_path_factory, name):
    assert_ran_cleanly(run_cases("simulated_offloading.py", tmp_path_factory)[name])


@pytest.mark.parametrize("name", ["duplicate_in_ddp", "duplicate_in_collective"])
def test_two_ranks_on_one_gpu_fail_under_nccl(cases, name):
    errors = [rank.error for rank in cases[name]]
    assert all(errors)
    assert any("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 0" in each for each in errors)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("refused_graph", "CUDA graphs"),
        ("refused_private_call", "torch._C._cuda_getCurrentRawStream"),
        ("refused_public_call", "torch.cuda.memory.caching_allocator_alloc"),
        ("refused_triton", "Triton kernels"),
        ("refused_device_check", "a check of where a tensor is stored"),
        ("refused_mixed_dtypes", "autocast between mixed dtypes"),
    ],
)
def test_what_is_not_imitated_fails_and_is_named(cases, name, feature):
    (rank,) = cases[name]
    (event,) = rank.events
    assert rank.error
    assert (event["event"], event["feature"]) == ("not-simulated", feature)
    assert f"case_{name}" in [function for _, _, function in event["stack"]]


@pytest.mark.needs("torch")
def test_frameworks_train_in_their_gpu_modes(tmp_path_factory):
    for ranks in run_cases("gpu_frameworks.py", tmp_path_factory).values():
        # They save and load checkpoints.
        assert_ran_cleanly(ranks, allowed=("saved-from-gpu", "loaded-unmapped"))


def test_installing_imports_nothing_heavy():
    program = (
        "import sys; from distlab.probe import gpus, startup; from distlab.probe.torch import gpu_demand;"
        "from distlab.checks.training import data_probe, replicas_probe; from distlab import ProcessEvent, emit;"
        "gpus.install(2); gpu_demand.install(); data_probe.install(); replicas_probe.install();"
        "print(*{'torch', 'typing', 'ctypes', 're'} & set(sys.modules))"
    )
    source = sys.modules["distlab"].__path__[0] + "/.."
    done = subprocess.run([sys.executable, "-S", "-c", program], cwd=source, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr
