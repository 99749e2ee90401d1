"""Names that release 0.1.0 made public must remain. New names pass."""

import json
from contextlib import closing

from maculink.config.settings import Config
from maculink.site import Site
from tests.golden.assertions import assert_released_work_finished
from tests.golden.public_names import collect_public_names
from tests.golden.released_site import PUBLIC_NAMES


def test_upgraded_site_finishes_its_jobs_with_every_released_name(released_directory):
    released_names = json.loads(PUBLIC_NAMES.read_text(encoding="utf-8"))

    current_names = collect_public_names(released_directory)

    missing_names = [
        f"{interface}: {name}"
        for interface, names in released_names.items()
        for name in names
        if name not in current_names[interface]
    ]
    assert not missing_names, "\n".join(missing_names)
    with closing(Site(Config(data_dir=released_directory / "data"))) as site:
        assert_released_work_finished(site)
