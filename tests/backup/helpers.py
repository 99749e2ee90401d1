"""Creates a site with unfinished work, and compares sites."""

from sqlalchemy import select
from typer.testing import CliRunner

from maculink.auth import accounts
from maculink.cli import app
from maculink.db import migrations
from maculink.demo.datasets import create_study
from maculink.grading import model_registry
from maculink.job_types import JobType
from maculink.jobs import report
from maculink.jobs.deliver import run_delivery_job
from maculink.jobs.recovery import requeue_unfinished_jobs
from maculink.studies import decisions
from maculink.worklist.listing import list_studies
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import Kind
from tests.support import factories
from tests.support.job_runner import make_synthetic_scan, run_queued_jobs, spool_dataset

PASSWORD = "a long enough password"


def add_unfinished_work(site):
    """Add three studies, waiting for delivery, for a report and for a grade."""
    accounts.create_user(site, "zoë", PASSWORD, "clinician")
    model_registry.activate_bundle(site, open_default_bundle(Kind.OCT), "zoë")
    urgent = factories.create_graded_study(
        site, factories.make_study_identity(), factories.make_line_scan(amd=True, fluid=True)
    )
    report.run_report_job(site, urgent)
    token = decisions.compute_findings_token(factories.load_study(site, urgent))
    decisions.record_decision(site, urgent, "zoë", token, None, "")
    factories.create_graded_study(
        site, factories.make_study_identity(), factories.make_photograph(amd=True, step=5)
    )
    spool_dataset(site, make_synthetic_scan(create_study()))
    return site


def finish_pending_work(site):
    """Run the jobs that recovery finds. Return each study's state, oldest first."""
    run_queued_jobs(site)
    requeue_unfinished_jobs(site)
    for name in {
        queued.job.subject
        for queued in site.queue.list_unfinished_jobs()
        if queued.job.task is JobType.DELIVER
    }:
        run_delivery_job(site, name)
    return [line["state"] for line in sorted(list_studies(site), key=lambda line: line["id"])]


def snapshot_site(site):
    """Return every row, as the current code reads it, and every stored file."""
    with site.read() as session:
        rows = {
            table.name: session.execute(select(table).order_by(table.c.id)).all()
            for table in migrations.get_metadata().sorted_tables
            if table.name not in ("reserved_study_ids", "clock_readings")
        }
    stored_paths = (
        path
        for subdirectory in ("spool", "reports", "bundles")
        for path in site.data_directory.get_path(subdirectory).rglob("*")
    )
    return rows, {
        path.relative_to(site.data_directory.root): path.read_bytes()
        for path in stored_paths
        if path.is_file()
    }


def write_config_file(site):
    path, url = site.data_directory.root.with_suffix(".toml"), site.config.database_url
    database = f"database_url = '{url.get_secret_value()}'" if url else ""
    path.write_text(f"data_dir = '{site.data_directory.root}'\n{database}\n")
    return path


def run_command(site, *arguments):
    """Run a command in this process and return its output. Its errors propagate."""
    command_line = [*map(str, arguments), "--config", str(write_config_file(site))]
    result = CliRunner().invoke(app, command_line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
