"""Real NCCL gives the results and the errors that simulated GPUs claim for it."""

import pytest
from support.forked_ranks import case_names, run_case


@pytest.mark.gpu
@pytest.mark.parametrize("name", case_names("simulated_nccl.py"))
def test_real_nccl_does_as_the_simulation(tmp_path, monkeypatch, name):
    monkeypatch.setenv("ON_REAL_GPUS", "1")
    ranks = run_case("simulated_nccl.py", name, tmp_path)
    assert [rank.error for rank in ranks] == [None, None], "".join(rank.traceback for rank in ranks)
