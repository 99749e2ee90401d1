"""Creates `fixtures/`. It calls the internals of release 0.1.0, so it runs only with that release.

    RELEASE/.venv/bin/python -m tests.golden.generate

RELEASE is an installed checkout of commit fb7268b. Every image is drawn.
"""

import json
import shutil
import sqlite3
import tarfile
import tempfile
from collections import defaultdict
from contextlib import closing
from dataclasses import MISSING, fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from maculink.backup.making import back_up
from maculink.identity import Patient, StudyIdentity
from maculink.results import Eye, Status, Urgency
from maculink.store import (
    accounts,
    bundles,
    columns,
    decisions,
    logins,
    operations,
    outbox,
    progress,
    schema,
    standing,
    tables,
)
from maculink.store.jobs import Job, Priority, Task
from maculink.store.site import Site
from maculink_models.grades import AredsGrade, BScanGrade, Finding, FundusGrade, Kind
from sqlalchemy import select, update

from maculink.config import load_config
from maculink.demo import devices, drawings
from maculink.demo.scan_patterns import radial, raster
from maculink.grading import Graders
from maculink.intake import spool
from maculink.jobs import pipeline
from maculink.jobs.deliver import deliver
from maculink_models.runtime.bundle import default_bundle, shipped_bundles
from tests.golden import released_site
from tests.golden.public_names import collect_public_names
from tests.golden.receivers import run_receivers

START_TIME = datetime(2026, 1, 12, 11, tzinfo=UTC)
PRESENT, ABSENT = Finding(True, 0.93), Finding(False, 0.04)


def create_identity(number, patient=None):
    patient = patient or Patient(f"G-{number}", "CLINIC", f"Müller^Jörg{number}", "19390214", "M")
    uid = f"2.25.{number}"
    return StudyIdentity(uid, patient, "20260112", "093000", "S1", f"A{number}", "Dr^Ito", "Macula")


def draw_scan(identity, condition="normal", eye=Eye.RIGHT, lines=None):
    """Return an OPT instance. It is blank if `condition` is None, which keeps the archive small."""
    lines = lines or radial(2)
    pixels = drawings.volume(condition or "normal", lines=lines)
    return devices.spectralis_opt(pixels * bool(condition), identity, eye, lines=lines)


def draw_photograph(identity, eye):
    rows, columns = np.indices((256, 256)) - 128
    disc = np.hypot(rows, columns) < 120
    return devices.photograph(np.uint8(disc[..., None] * (190, 90, 40)), identity, eye)


class SiteBuilder:
    def __init__(self, site):
        self.site = site
        self.graders = Graders(bundles.active_bundles(site), "cpu", 1)

    def receive(self, dataset, **origin):
        """Pass `dataset` through intake, and return its row."""
        file = devices.save(dataset, self.site.folder.root.parent / "received.dcm")
        incoming = spool.Incoming(self.site, spool.Source("DEVICE", **origin))
        incoming.write(file.read_bytes())
        incoming.finish()
        with self.site.read() as session:
            return session.scalar(select(tables.Instance).order_by(tables.Instance.id.desc()))

    def grade(self, dataset, source=None, origin=None, **overrides):
        """Receive and grade `dataset`, with `overrides` in its result. Return its study's id."""
        instance = self.receive(dataset, **origin or {})
        result, maps, seconds = pipeline.grade_stored(self.site, self.graders, instance)
        if overrides:
            overrides = {"status": Status.GRADED, "reason": None} | overrides
        result = replace(result, source=replace(result.source, **source or {}), **overrides)
        with self.site.write() as session:
            progress.record_first_grade(self.site, session, instance.id, result, maps, seconds)
        return instance.study_id

    def grade_photograph(self, identity, eye, grade, **overrides):
        return self.grade(draw_photograph(identity, eye), photograph=grade, **overrides)

    def deliver_all(self):
        for name in ("pacs", "hl7", "webhook"):
            deliver(self.site, name)

    def record_decision(self, study_id, urgency=None, reason=""):
        with self.site.read() as session:
            token = decisions.findings_token(session.get(tables.Study, study_id))
        decisions.decide(self.site, study_id, released_site.USERNAME, token, urgency, reason)

    def update_row(self, table, row_id, **values):
        with self.site.write() as session:
            session.execute(update(table).where(table.id == row_id).values(**values))


def add_accounts(site):
    username, password = released_site.USERNAME, released_site.PASSWORD
    accounts.create_user(site, username, password, "administrator")
    accounts.create_user(site, "former", password, "clinician")
    accounts.set_disabled(site, "former", True, username)
    with patch("secrets.token_urlsafe", return_value=released_site.API_TOKEN.removeprefix("mcl_")):
        accounts.create_token(site, "records", accounts.Scope.DECIDE, username)
    for scope in ("read", "send", "metrics"):
        accounts.create_token(site, scope, accounts.Scope(scope))
    logins.log_in(site, username, password, "127.0.0.1")
    with site.write() as session:
        session.add(accounts.LoginAttempt(username_digest=accounts.digest("x"), address="::1"))


def add_finished_studies(builder):
    """Study 1 is delivered and overridden. Study 2 is withdrawn, with its retraction still due."""
    site = builder.site
    overridden = builder.grade(draw_scan(create_identity(1), "fluid"))
    wet = FundusGrade(None, PRESENT, PRESENT, ABSENT, no_step="wet AMD is suspected")
    withdrawn = builder.grade_photograph(create_identity(2), Eye.LEFT, wet)
    for study_id in (overridden, withdrawn):
        pipeline.report(site, study_id)
    builder.deliver_all()
    builder.record_decision(overridden, Urgency.ROUTINE, "Known; injected on Friday.")
    decisions.withdraw(site, withdrawn, "admin (command line)", "wrong patient")


def add_unreported_studies(builder):
    """Studies 3 to 7 are graded and wait for their reports, which together use every SR code."""
    identity = create_identity(3)
    unchecked_source = {
        "scale_assumed": True,
        "scan_id": "scan 2",
        "concatenation_uid": "2.25.77",
        "stack_position": 3,
        "scan_instances": 2,
    }
    bscans = (BScanGrade(None, PRESENT, ABSENT, True), BScanGrade("the retina is cut off"))
    builder.grade(draw_scan(identity, None), unchecked_source, device_checked=False, bscans=bscans)
    estimate = FundusGrade(
        None, PRESENT, ABSENT, PRESENT, AredsGrade(4, 1, 1, 2, 8, (7, 9), True), True
    )
    builder.grade_photograph(identity, Eye.LEFT, estimate, origin={"secondary_capture": True})
    builder.grade_photograph(
        identity, None, FundusGrade("too dark"), status=Status.UNGRADABLE, reason="too dark"
    )
    builder.grade_photograph(identity, None, None, status=Status.SKIPPED, reason="a red-free image")
    builder.grade_photograph(
        identity,
        Eye.LEFT,
        None,
        source={"sop_instance_uid": "1.02.x"},
        status=Status.FAILED,
        reason="the pixel data are cut short",
    )

    scored = FundusGrade(None, PRESENT, ABSENT, ABSENT, AredsGrade(3, 0, 0, 0, 4, (3, 5), False))
    routine = builder.grade_photograph(
        create_identity(4), Eye.RIGHT, replace(scored, rules_out_wet_amd=True)
    )
    builder.record_decision(routine)

    dry, wet = BScanGrade(None, ABSENT, ABSENT), BScanGrade(None, ABSENT, Finding(True, 0.999))
    lone_fluid = draw_scan(create_identity(5), None, lines=raster(49))
    builder.grade(lone_fluid, bscans=(*[dry] * 24, wet, *[dry] * 24))
    builder.grade(draw_scan(create_identity(6), None), bscans=(dry, dry))
    builder.grade(draw_scan(create_identity(7), None, Eye.LEFT), bscans=(wet, wet))


def add_failed_studies(builder):
    """Studies 8 and 9 share a UID. They carry every kind of failure, and a re-grade's results."""
    site, normal = builder.site, FundusGrade(None, ABSENT, ABSENT, ABSENT)
    failed = builder.grade_photograph(
        create_identity(8), Eye.RIGHT, normal, origin={"retrieved": True}
    )
    held = builder.grade_photograph(create_identity(8, Patient()), Eye.RIGHT, normal)
    for _ in range(progress.MAX_STRIKES):
        progress.strike(site, Job(Task.REPORT, str(failed)), "its worker crashed")
    with site.write() as session:
        study = standing.lock_study(session, held)
        before, study.held = study.summary, "Right eye: signs of wet AMD."
        standing.settle(site, session, study)
        outbox.send_alert(site, session, study, tables.Cause.RAISED, study.summary)
        finished = operations.RegradeRun(
            slot="nightly 2026-01-12T01:00:00+00:00",
            deadline=START_TIME,
            finished_at=START_TIME,
            cursor=4,
            remaining=2,
        )
        session.add_all([finished, running := operations.RegradeRun(slot="by hand")])
        session.flush()
        change = operations.Change(before, study.summary)
        session.add(
            operations.RegradeItem(
                run_id=finished.id, study_id=held, outcome="reopened", change=change, detail="note"
            )
        )
        session.add(item := operations.RegradeItem(run_id=running.id, study_id=1))
        session.flush()
        site.enqueue(session, Job(Task.REGRADE, str(item.id), Priority.NIGHTLY))
        session.add(operations.Backfilled(study_instance_uid="2.25.8", instance_count=1))
        process = operations.Process(name="grader-0", role="grader", host="old", pid=1, ready=True)
        session.add(process)
        delivery = {"study_id": 1, "report_id": 1, "attempts": 2, "last_error": "Refused."}
        session.add(
            tables.Delivery(
                **delivery,
                destination="retired",
                state=tables.DeliveryState.FAILED,
                commitment_uid="2.25.99",
                stored=(("1.2.840.10008.5.1.4.1.1.88.33", "2.25.98"),),
            )
        )
    pipeline.report(site, held)  # its delivery stays pending


def add_ungraded_study(builder):
    """Study 10's grading job is owned by a process that no longer exists."""
    instance = builder.receive(draw_scan(create_identity(10), "fluid", Eye.LEFT))
    builder.update_row(tables.Instance, instance.id, strikes=1)
    with closing(sqlite3.connect(builder.site.folder.database)) as database, database:
        database.execute(
            "UPDATE workflow_status SET status = 'PENDING', executor_id = 'grader-0' "
            "WHERE workflow_uuid LIKE ?",
            [f"grade:{instance.id}:%"],
        )


def add_retracted_study(builder):
    """Study 11's retraction is built and waits for delivery."""
    study_id = builder.grade_photograph(create_identity(11), Eye.LEFT, FundusGrade(None, ABSENT))
    pipeline.report(builder.site, study_id)
    decisions.withdraw(builder.site, study_id, "admin (command line)", "wrong eye")
    pipeline.report(builder.site, study_id)


def require_non_default_values(site):
    """Fail unless every column and every stored dataclass field differs from its default once."""
    is_covered = defaultdict(bool)

    def visit_value(value):
        if is_dataclass(value):
            for field in fields(value):
                item = getattr(value, field.name)
                is_set = field.default is MISSING or item != field.default
                is_covered[f"{type(value).__name__}.{field.name}"] |= is_set
                visit_value(item)
        elif isinstance(value, tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                visit_value(item)

    with site.read() as session:
        for table in schema.all_tables().sorted_tables:
            for column in table.columns:
                values = session.scalars(select(column)).all()
                default = getattr(column.default, "arg", None)
                is_covered[str(column)] = any(v is not None and v != default for v in values)
                visit_value(tuple(values))
    assert all(is_covered.values()), [name for name, value in is_covered.items() if not value]


def create_site(directory):
    offset = datetime.now(UTC) - START_TIME
    clock = SimpleNamespace(now=lambda zone: datetime.now(zone) - offset)
    with run_receivers() as receivers, patch.object(columns, "datetime", clock):
        settings = 'data_dir = "data"\nquiet_seconds = 0\ntimezone = "Europe/London"\n'
        (directory / "maculink.toml").write_text(settings + receivers.format_settings())
        site = Site.open(load_config(directory / "maculink.toml"))
        builder = SiteBuilder(site)
        add_accounts(site)
        add_finished_studies(builder)
        add_unreported_studies(builder)
        add_failed_studies(builder)
        add_ungraded_study(builder)
        add_retracted_study(builder)
        require_non_default_values(site)
        offset = datetime.now(UTC) - START_TIME - timedelta(hours=1)
        assert back_up(site, directory / "backups").path.name == released_site.BACKUP_NAME
        site.close()


def write_archive(directory):
    def filter_member(member):
        if Path(member.name).parent.name == "bundles":
            return None
        mtime = int(START_TIME.timestamp())
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=mtime, deep=False)

    with tarfile.open(released_site.SITE_ARCHIVE, "w:xz", preset=9) as archive:
        for name in ("data", "backups"):
            archive.add(directory / name, name, filter=filter_member)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False, sort_keys=True) + "\n")


if __name__ == "__main__":
    write_json(released_site.BUNDLE_VERSIONS, {b.name: b.version for b in shipped_bundles()})
    for bundle in map(default_bundle, Kind):
        shutil.copytree(bundle.path, released_site.BUNDLES / bundle.name, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        create_site(Path(first))
        write_archive(Path(first))
        names = collect_public_names(released_site.extract_released_site(Path(second)))
    write_json(released_site.PUBLIC_NAMES, names)
