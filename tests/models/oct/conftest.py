from functools import cache

import pytest

from maculink.demo import synthetic_oct
from maculink_models.runtime.bundle import find_bundle


@pytest.fixture(scope="session")
def grader():
    from maculink_models.oct.grader import OctGrader

    return OctGrader(find_bundle("oct-default"), threads=2)


@pytest.fixture(scope="session")
def synthetic_bscan():
    return cache(synthetic_oct.generate_bscan)
