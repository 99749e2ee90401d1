import pytest

from tests.intake.fixtures import pacs, tls  # noqa: F401
from tests.support.orthanc import _shared_orthanc, orthanc  # noqa: F401


@pytest.fixture
def site(make_site, pacs):  # noqa: F811
    return make_site(destinations=[pacs.to_settings()])


@pytest.fixture
def any_site(make_site, any_database, pacs):  # noqa: F811
    return make_site(destinations=[pacs.to_settings()], **any_database)
