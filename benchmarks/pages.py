"""Response times of the pages and the API over a large archive, through a server on loopback.

    python -m benchmarks.pages DIRECTORY --studies 1000000 --database-url postgresql://...

An empty database is filled first. One that this benchmark has filled is used as it is.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx
from sqlalchemy import select

from benchmarks.page_data import FOLLOW_UP_STUDY_ID, fill_database, get_copy_id
from benchmarks.timing import print_measurement
from maculink.auth import accounts
from maculink.config.settings import Config
from maculink.db.models.auth import Role
from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.domain.worklist import WorklistRank
from maculink.site import Site
from maculink.web.server import run_web_server
from maculink.worklist.queries import KeysetPosition
from tests.support.external_tools import find_free_port
from tests.web.helpers import PASSWORD, get_form_value, log_in

# Above 10, so that PostgreSQL's generic plans for prepared statements are timed too.
_REPEAT_COUNT = 15


def measure_page_times(
    directory: Path, study_count: int = 100_000, database_url: str | None = None, pattern: str = ""
) -> dict[str, float]:
    """Return the median seconds of each request whose name matches the regex `pattern`."""
    settings = {
        "data_dir": directory,
        "database_url": database_url,
        "quiet_seconds": 0,
        "web": {"port": find_free_port()},
    }
    with closing(Site.open(Config.model_validate(settings))) as site:
        if not accounts.has_users(site):
            fill_database(site, study_count)
            accounts.create_user(site, "benchmark", PASSWORD, Role.ADMINISTRATOR)
        url = f"http://127.0.0.1:{site.config.web.port}"
        with (
            run_web_server(site),
            httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
        ):
            log_in(client, "benchmark")
            seconds = {
                name: _measure_median_seconds(partial(client.get, path))
                for name, path in _list_paths(site, study_count).items()
                if re.search(pattern, name)
            }
            if re.search(pattern, "decision"):
                seconds["decision"] = _measure_decision(client)
            return seconds


def _list_paths(site: Site, study_count: int) -> dict[str, str]:
    with site.read() as session:
        query = select(Study).where(Study.is_open, Study.worklist_rank == WorklistRank.NONE.value)
        late = session.scalars(query.order_by(Study.id.desc()).offset(60).limit(1)).one()
        cursor = KeysetPosition(0, late.worklist_rank, late.waiting_since, late.id).cursor
        patient = late.identity.patient
        scan_id = session.get_one(Study, FOLLOW_UP_STUDY_ID).instances[1].id
    study_id, follow_up = get_copy_id(study_count, 0.5), f"/studies/{FOLLOW_UP_STUDY_ID}"
    last_year = get_utc_now().year - 1
    return {
        "worklist": "/",
        "worklist, last pages": f"/?after={cursor}",
        "worklist, referrals": "/?group=referrals",
        "worklist, treated eyes": "/?group=treated",
        "worklist, overdue": "/?show=overdue",
        "worklist, failed": "/?show=failed",
        "worklist, one day": f"/?since={last_year}-06-01&until={last_year}-06-01",
        "all studies": "/?show=all",
        "all studies, by urgency and date": f"/?show=all&urgency=urgent&until={last_year}-06-01",
        "all studies, no match for filter": "/?show=all&review_kind=technical",
        "search, ID": f"/?show=all&q={patient.id}",
        "search, name": f"/?show=all&q={patient.name}",
        "search, birth date": f"/?show=all&q={patient.birth_date}",
        "search, common fragment": "/?show=all&q=smi",
        "search, no match": "/?show=all&q=nobody",
        "search, two letters": "/?show=all&q=zq",
        "search among open, no match": "/?q=nobody",
        "study": f"/studies/{study_id}",
        "study, 100 visits": follow_up,
        "B-scan with outlines": f"{follow_up}/images/{scan_id}/24?outlines=true",
        "scan map": f"{follow_up}/maps/{scan_id}",
        "thickness map": f"{follow_up}/maps/{scan_id}?thickness=true",
        "report PDF": f"{follow_up}/report.pdf",
        "merge": f"/studies/{study_id}/merge?q=smi",
        "re-grade run": "/regrades/1",
        "audit trail": "/audit",
        "audit trail, unknown user": "/audit?actor=nobody",
        "audit trail, patient": f"/audit?patient={patient.id}",
        "audit trail, common name": "/audit?patient=smi",
        "audit trail, old date": f"/audit?until={last_year}-01-01",
        "Quality": "/quality",
        "Quality PDF": "/quality.pdf",
        "API worklist": "/api/studies",
        "API study, 100 visits": f"/api{follow_up}",
        "metrics": "/metrics",
    }


def _measure_decision(client: httpx.Client) -> float:
    """Time the form that acknowledges a study and finds the next one."""
    csrf = get_form_value(client.get("/"), "csrf")
    studies = iter(client.get("/api/studies?urgency=routine").json()["studies"])

    def acknowledge_next_study() -> httpx.Response:
        study = next(studies)
        form = {"csrf": csrf, "findings_token": study["findings_token"]}
        return client.post(f"/studies/{study['id']}/decisions", data=form)

    return _measure_median_seconds(acknowledge_next_study)


def _measure_median_seconds(send_request: Callable[[], httpx.Response]) -> float:
    seconds = []
    for _ in range(_REPEAT_COUNT):
        start = time.perf_counter()
        if (response := send_request()).is_error:
            response.raise_for_status()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pages", description=__doc__)
    parser.add_argument("directory", type=Path, help="the site's data directory")
    parser.add_argument("--studies", type=int, default=1_000_000)
    parser.add_argument("--database-url", help="default: SQLite in the directory")
    parser.add_argument("--only", default="", metavar="REGEX", help="the requests to time")
    arguments = parser.parse_args()
    times = measure_page_times(
        arguments.directory, arguments.studies, arguments.database_url, arguments.only
    )
    for name, seconds in times.items():
        print_measurement(f"Page, {name}", seconds * 1000, "ms")


if __name__ == "__main__":
    main()
