import pytest

from maculink.config.settings import Config
from maculink.site import Site
from maculink_models.errors import MaculinkError
from tests.support.factories import make_study_identity, receive_instance


def test_data_directory_is_made_private(tmp_path):
    tmp_path.chmod(0o755)
    Site.open(Config(data_dir=tmp_path)).close()
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_sticky_directory_is_rejected_unchanged(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(MaculinkError, match="Use a dedicated directory"):
        Site.open(Config(data_dir=tmp_path))
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


def test_images_without_database_are_rejected(site):
    receive_instance(site, make_study_identity())
    site.close()
    site.data_directory.database.unlink()
    with pytest.raises(MaculinkError, match="holds images, but the database"):
        Site.open(site.config)
    assert not site.data_directory.database.exists()
