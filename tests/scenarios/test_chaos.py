"""A short slice of `./dev soak`."""

import pytest

from tests.support.chaos import run_job


@pytest.mark.parametrize("seed", [1, 2])
def test_a_job_survives_random_faults(tmp_path, seed):
    assert run_job(tmp_path, seed, faults=15).total() == 15
