import pytest

from maculink.config.settings import Config
from maculink.demo.mock_pacs import run_mock_pacs
from maculink.site import Site
from tests.support import factories


@pytest.fixture
def pacs():
    with run_mock_pacs() as mock_pacs:
        yield mock_pacs


@pytest.fixture
def destinations(pacs):
    return [{"name": "pacs", "host": "127.0.0.1", "port": pacs.port, "ae_title": "PACS"}]


@pytest.fixture
def make_bare_site(tmp_path):
    """A factory of uninitialized sites, with no directory and no tables."""
    sites = []

    def create_site(**settings):
        defaults = {"data_dir": tmp_path / f"bare{len(sites)}", "quiet_seconds": 0}
        sites.append(Site(Config.model_validate(defaults | settings)))
        return sites[-1]

    yield create_site
    for site in sites:
        site.close()


@pytest.fixture
def backup_directory(tmp_path):
    return tmp_path / "backups"


@pytest.fixture
def image_name(site):
    """The name of the one file of a site with one study."""
    return factories.receive_instance(site, factories.make_study_identity()).file
