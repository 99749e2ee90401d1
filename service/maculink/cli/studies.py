"""`maculink studies`, `withdraw`, `retry` and `release`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from maculink.cli.options import AsJson, ConfigFile, format_site_hint, get_operator_name, open_site
from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.worklist.listing import StudyListRow

_DEFAULT_ROW_COUNT = 100


def studies(
    config: ConfigFile = None,
    as_json: AsJson = False,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help=f"How many to list: {_DEFAULT_ROW_COUNT}, or with --json all."),
    ] = None,
) -> None:
    """List studies, most urgent first."""
    from maculink.config.settings import load_config
    from maculink.worklist.listing import list_configured_studies

    settings = load_config(config)
    if as_json:
        for row in list_configured_studies(settings, limit):
            print(json.dumps(row))
    elif rows := list(list_configured_studies(settings, (limit or _DEFAULT_ROW_COUNT) + 1)):
        _print_table(rows, limit or _DEFAULT_ROW_COUNT)
    else:
        print(f"No studies yet{format_site_hint(settings, config)}")


def _print_table(rows: list[StudyListRow], limit: int) -> None:
    from rich.table import Column, Table

    from maculink.cli.console import build_text_cell, build_urgency_cell, print_table

    number, urgency, visit, state = (
        Column(name, no_wrap=True) for name in ("No.", "Urgency", "Visit", "State")
    )
    table = Table(number, urgency, "Patient ID", visit, state, "Reason", box=None)
    for row in rows[:limit]:
        table.add_row(
            str(row["id"]),
            build_urgency_cell(row["urgency"]),
            build_text_cell(row["patient_id"]),
            row["visit_date"],
            row["state"],
            build_text_cell(row["reason"]),
        )
    print_table(table)
    if len(rows) > limit:
        print(f"These are the first {limit}. For more, give --limit.")


def withdraw(
    study: Annotated[str, typer.Argument(help="Its number in `studies`, or its UID.")],
    reason: Annotated[str, typer.Option(help="Goes into the retraction and the audit trail.")],
    config: ConfigFile = None,
) -> None:
    """Retract a study of the wrong patient or eye, so that it can be sent again."""
    from maculink.cli.console import replace_control_characters
    from maculink.studies.withdrawal import withdraw_study
    from maculink.worklist import lookup

    if not reason.strip():
        raise MaculinkError("--reason must not be blank.")
    site = open_site(config)
    study_id = lookup.find_study_id(site, study)
    withdraw_study(site, study_id, get_operator_name(), reason.strip())
    print(f"Study {study_id} is withdrawn. The service retracts any report that it had.")
    print("Unchanged copies of its images are ignored: resend a correct one with a new UID.")
    print("Remove these from the PACS, then send the corrected scans:")
    for description, uid in lookup.list_study_uids(site, study_id):
        print(f"{description}\t{replace_control_characters(uid)}")


def retry(
    study: Annotated[str | None, typer.Argument(help="Its number or UID; by default, all.")] = None,
    config: ConfigFile = None,
) -> None:
    """Send failed deliveries again, and rebuild reports that could not be made."""
    from maculink.audit import commit_audit_entry
    from maculink.outbox.attempts import retry_failed_deliveries
    from maculink.studies.failures import retry_failed_reports
    from maculink.worklist import lookup

    site = open_site(config)
    study_id = lookup.find_study_id(site, study) if study else None
    deliveries, reports = (
        retry_failed_deliveries(site, study_id),
        retry_failed_reports(site, study_id),
    )
    outcome = f"Deliveries queued again: {deliveries}. Reports queued again: {reports}."
    commit_audit_entry(site, get_operator_name(), "retry", study_id, outcome)
    print(outcome)


def release(
    study: Annotated[str, typer.Argument(help="Its number in `studies`, or its UID.")],
    config: ConfigFile = None,
) -> None:
    """Send the results of a study that arrived in silent mode or by backfill."""
    from maculink.studies.release import release_study
    from maculink.worklist import lookup

    site = open_site(config)
    study_id = lookup.find_study_id(site, study)
    release_study(site, study_id, get_operator_name())
    print(f"Study {study_id} is released. The service sends its report.")
