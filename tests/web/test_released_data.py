"""The pages and the API on a site that release 0.1 wrote."""

import re
from contextlib import closing

from maculink.config.settings import Config
from maculink.db.models.studies import Study
from maculink.site import Site
from maculink.worklist.csv_export import export_csv
from tests.golden.released_site import extract_released_site
from tests.support import factories
from tests.web.helpers import get_page_text
from tests.worklist.helpers import list_study_ids, parse_csv


def test_every_released_study_is_shown_and_found(tmp_path, create_logged_in_client):
    directory = extract_released_site(tmp_path / "released")
    with closing(Site.open(Config(data_dir=directory / "data"))) as site:
        client = create_logged_in_client(site, "new.admin", "administrator")
        studies = factories.load_rows(site, Study)
        for study in studies:
            page = client.get(f"/studies/{study.id}")
            assert " ".join(study.reason.split()) in get_page_text(page)
            for url in re.findall(r'(?:img src|data-map)="(/studies[^"]*)"', page.text):
                assert client.get(url).status_code == 200, url
            assert client.get(f"/api/studies/{study.id}").json()["urgency"] == study.urgency
            assert study.id in list_study_ids(site, show="all", q=study.identity.patient.id)
        for path in ("/", "/?show=all", "/audit", "/regrades/1"):
            assert client.get(path).status_code == 200, path
        assert len(parse_csv(b"".join(export_csv(site, "admin")))) == len(studies) > 1
