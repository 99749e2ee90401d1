import pytest

from tests.golden.released_site import extract_released_site


@pytest.fixture
def released_directory(tmp_path):
    return extract_released_site(tmp_path / "released")
