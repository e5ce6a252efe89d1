"""Seeded random calls: shapes, tails, strides, dtypes and extras in any combination."""

import pytest

from tests.support.parity import check_step
from tests.support.random_calls import random_calls


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_extras", [False, True], ids=["plain", "extras"])
def test_random_calls(any_target, with_extras, seed):
    size = (12, 20_000) if any_target.simulated else (25, 100_000)
    for shape, call in random_calls(seed, *size, with_extras):
        check_step(any_target, shape, **call)
