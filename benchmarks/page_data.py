"""Fills a site for the page benchmark.

A few template studies and one patient with 100 visits go through the service's own intake and
triage. SQL then copies the templates, which takes minutes for a million studies. Half of the
copies are open, as at a site that has fallen far behind: the worst case for the worklist.
"""

from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select, text
from sqlalchemy.orm import Session

from maculink.db.migrations import get_metadata
from maculink.db.models.operations import RegradeRun
from maculink.db.models.studies import Grade
from maculink.db.types import get_utc_now
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye
from maculink.regrade.queries import get_run_counts
from maculink.site import Site
from maculink.studies import treatment
from maculink.studies.decisions import compute_findings_token, record_decision
from tests.support import factories
from tests.support.job_runner import run_queued_jobs
from tests.web.helpers import store_measured_volume

VISIT_COUNT = 100
FOLLOW_UP_STUDY_ID = VISIT_COUNT
"""The last of the 100 visits."""

_TEMPLATE_IDS = range(VISIT_COUNT + 1, VISIT_COUNT + 4)
_FIRST_COPY_ID = 1001
_SPAN_SECONDS = 730 * 86400
_DECIDED_FRACTION = 0.1
"""Only the newest closed studies get a decision row, to bound the size of the database."""
_SYLLABLES = "andberchadorelsfinguthalivejonkermorneloakparrossmitoruldwin"


def fill_database(site: Site, study_count: int) -> None:
    """Add `study_count` studies of a third as many patients, over two years, to an empty site."""
    _create_follow_up(site)
    _create_templates(site)
    with site.write() as session:
        session.add(run := RegradeRun(slot="benchmark", finished_at=get_utc_now()))
        session.flush()
        _copy_templates(session, study_count)
        run.counts = get_run_counts(session, run)
    if not site.database.file:  # as autovacuum would have by now
        with site.database.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(
                "VACUUM ANALYZE"
            )


def get_copy_id(study_count: int, fraction: float) -> int:
    """Return the id of the copy at `fraction` of the two years."""
    return _FIRST_COPY_ID + int((study_count - 1) * fraction)


def _create_follow_up(site: Site) -> None:
    """Monthly visits with an injection each. Only the last two have pixels: 49 B-scans an eye."""
    identities = [
        factories.make_study_identity(date=f"{get_utc_now() - timedelta(28 * age):%Y%m%d}")
        for age in reversed(range(VISIT_COUNT))
    ]
    results = []
    for index, identity in enumerate(identities):
        if index == 0 or index >= VISIT_COUNT - 2:
            for eye, srf_um in ((Eye.RIGHT, 60), (Eye.LEFT, 0)):
                instance = store_measured_volume(site, identity, srf_um, eye, bscan_count=49)
                with site.read() as session:
                    query = select(Grade.result).where(Grade.instance_id == instance.id)
                    results.append(session.scalars(query).one())
        else:
            sources = [
                replace(r.source, sop_instance_uid=factories.generate_uid()) for r in results
            ]
            copies = [replace(r, source=s) for r, s in zip(results, sources, strict=True)]
            factories.create_graded_study(site, identity, *copies)
        study = factories.load_study(site, index + 1)
        treatment.record_injection(site, study.id, Eye.RIGHT, study.visited_at.date(), "", "dr.lee")
        if study.id != FOLLOW_UP_STUDY_ID:
            record_decision(site, study.id, "dr.lee", compute_findings_token(study))
        if index == VISIT_COUNT - 2:  # reports are built for the last visit only
            with site.write() as session:
                session.execute(
                    text("UPDATE studies SET state = 'done', reported_revision = revision")
                )
            site.queue.remove_jobs(site.queue.list_unfinished_jobs())
    run_queued_jobs(site)


def _create_templates(site: Site) -> None:
    """An unflagged, a routine and an urgent study, each with both eyes and a decision."""
    for index, study_id in enumerate(_TEMPLATE_IDS):
        patient = PatientIdentity("@id", f"CLINIC{index}", "@name", "19000101", "F")
        identity = factories.make_study_identity(patient)
        for eye in Eye:
            store_measured_volume(site, identity, 60 * (index == 2), eye, has_amd=index > 0)
        token = compute_findings_token(factories.load_study(site, study_id))
        record_decision(site, study_id, "dr.lee", token)


def _copy_templates(session: Session, study_count: int) -> None:
    last_id = get_copy_id(study_count, 1)
    is_sqlite = session.get_bind().dialect.name == "sqlite"
    age = f"({last_id} - n) * {_SPAN_SECONDS / study_count}"
    now = f"'{get_utc_now():%Y-%m-%d %H:%M:%S}'"
    timestamp = (
        f"datetime({now}, -({age}) || ' seconds') || '.000000'"
        if is_sqlite
        else f"TIMESTAMP {now} - {age} * INTERVAL '1 second'"
    )
    unflagged_id, routine_id, urgent_id = _TEMPLATE_IDS
    session.execute(
        text(f"""CREATE TEMPORARY TABLE numbers AS
            WITH RECURSIVE series(n) AS (
                SELECT CAST({_FIRST_COPY_ID} AS BIGINT)
                UNION ALL SELECT n + 1 FROM series WHERE n < {last_id})
            SELECT n, {timestamp} AS at, n * 7919 % {study_count // 3 + 1} + {_FIRST_COPY_ID} AS p,
                n % 7 < 3 OR n % 14 = 3 AS is_open, n % 499 = 0 AS has_failed,
                CASE WHEN n % 20 < 14 THEN {unflagged_id} WHEN n % 20 < 19 THEN {routine_id}
                    ELSE {urgent_id} END AS template_id
            FROM series""")
    )

    def copy_rows(table: str, source: str, **expressions: str) -> None:
        """Columns without an expression are copied from the row `t` of `source`."""
        names = [
            c.name
            for c in get_metadata().tables[table].c
            if " t " in source or c.name in expressions
        ]
        values = ({"id": "n", "study_id": "n"} | expressions).get
        columns = ", ".join(f'"{name}"' for name in names)
        selection = ", ".join(values(name, f't."{name}"') for name in names)
        session.execute(text(f"INSERT INTO {table} ({columns}) SELECT {selection} FROM {source}"))
        if not is_sqlite:
            session.execute(text(f"SELECT setval('{table}_id_seq', max(id)) FROM {table}"))

    def build_syllable(divisor: int) -> str:
        return f"substr('{_SYLLABLES}', CAST(p / {divisor} % 20 * 3 + 1 AS INTEGER), 3)"

    name = " || ".join([*map(build_syllable, (1, 20, 400)), "' '", build_syllable(8000), "'a'"])
    born = "(1930 + p % 47) || '-' || substr((101 + p % 12) || '', 2) || '-' || (10 + p % 19)"
    patient_id, uid = "'p' || (10000000 + p)", "'2.25.' || n"
    copy_rows("patients", "(SELECT DISTINCT p FROM numbers) AS patients", id="p")
    copy_rows(
        "studies",
        "numbers JOIN studies t ON t.id = template_id ORDER BY n",
        key=uid,
        patient_id="p",
        study_instance_uid=uid,
        identity=f"""replace(replace(replace(t.identity, '@id', {patient_id}), '@name', {name}),
            '19000101', replace({born}, '-', ''))""",
        search_id=patient_id,
        search_text=f"{patient_id} || ' a' || n || ' ' || {born} || ' ' || {name}",
        acquisitions="NULL",
        state="CASE WHEN has_failed THEN 'failed' ELSE 'done' END",
        reported_revision="t.revision",
        open="is_open",
        is_treated="n % 40 = 19",
        **dict.fromkeys(("visited_at", "received_at", "last_arrival_at", "waiting_since"), "at"),
    )
    # The first instance and grade are those of a localizer, which keeps these rows small.
    first_row = "numbers JOIN {} t ON t.id = 1 ORDER BY n".format
    copy_rows(
        "instances", first_row("instances"), sop_instance_uid=uid, grade_id="n", received_at="at"
    )
    copy_rows("grades", first_row("grades"), instance_id="n", graded_at="at")
    summary = """'{"urgency": "none", "reason": ""}'"""
    copy_rows("reports", first_row("reports"), created_at="at", summary=summary)
    decided_from = get_copy_id(study_count, 1 - _DECIDED_FRACTION)
    copy_rows(
        "decisions",
        f"numbers JOIN decisions t ON t.study_id = template_id "
        f"WHERE NOT is_open AND n > {decided_from} ORDER BY n",
        decided_at="at",
    )
    copy_rows(
        "deliveries",
        "numbers",
        study_id="n",
        report_id="n",
        destination="'pacs'",
        state="CASE WHEN has_failed THEN 'failed' ELSE 'sent' END",
        **dict.fromkeys(("priority", "attempts"), "0"),
        **dict.fromkeys(("created_at", "next_attempt_at", "sent_at"), "at"),
    )
    copy_rows(
        "audit",
        "numbers",
        study_id="n",
        at="at",
        actor="'user' || n % 50",
        action="'view study'",
        detail="''",
    )
    outcome = "CASE WHEN has_failed THEN 'failed' ELSE 'unchanged' END"
    copy_rows("regrade_items", "numbers", run_id="1", study_id="n", outcome=outcome)
    session.execute(text("DROP TABLE numbers"))
