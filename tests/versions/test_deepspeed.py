"""`make test-versions` runs this. Beside the other tests, DeepSpeed would change what Accelerate and Lightning do."""

import pytest
from support.forked_ranks import case_names, run_cases


@pytest.mark.sweep
@pytest.mark.parametrize("name", case_names("simulated_deepspeed.py"))
def test_it_takes_the_steps_of_torchs_adam_and_compiles_nothing(tmp_path_factory, name):
    ranks = run_cases("simulated_deepspeed.py", tmp_path_factory)[name]
    assert {rank.traceback or rank.error for rank in ranks} == {None}
