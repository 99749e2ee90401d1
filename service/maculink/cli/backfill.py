"""`maculink backfill`: pull earlier studies from the PACS."""

from collections import Counter
from datetime import date, datetime
from typing import Annotated

import typer

from maculink.cli.options import ConfigFile, get_operator_name
from maculink_models.errors import MaculinkError

_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]


def backfill(
    since: Annotated[
        datetime,
        typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="The first day, as 2024-01-31."),
    ],
    until: Annotated[
        datetime | None,
        typer.Option(
            formats=_DATE_FORMATS, metavar="DATE", help="The last day; by default, today."
        ),
    ] = None,
    send_reports: Annotated[
        bool,
        typer.Option("--send-reports", help="Also send these studies' reports and alerts."),
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Pull earlier studies from the PACS as history, newest first. Run it again to resume."""
    from maculink.archive.backfill import Backfill, RetrievalStatus
    from maculink.archive.query import iter_months
    from maculink.cli.console import create_progress_display
    from maculink.config.settings import load_config
    from maculink.site import Site

    settings = load_config(config)
    first_day, last_day = since.date(), (until or datetime.now(settings.zone)).date()
    if not date(1900, 1, 1) <= first_day <= last_day:
        raise MaculinkError(f"--since must lie between 1900 and {last_day}.")
    releasing_actor = get_operator_name() if send_reports else None
    backfill_run, periods = (
        Backfill(Site.open(settings), releasing_actor),
        list(iter_months(first_day, last_day)),
    )
    status_counts: Counter[RetrievalStatus] = Counter()
    instance_count = 0
    try:
        with create_progress_display() as progress:
            task = progress.add_task("Studies of the month")
            for period in progress.track(periods, description="Months"):
                studies = backfill_run.list_studies(period)
                progress.reset(task, total=len(studies), description=f"{period.first_day:%B %Y}")
                for study in studies:
                    result = backfill_run.retrieve_study(study)
                    status_counts[result.status] += 1
                    instance_count += result.new_instance_count
                    if result.error_message:
                        progress.print(f"Study {study.uid!r}: {result.error_message}")
                    progress.advance(task)
                if studies:
                    progress.print(f"{period.first_day:%Y-%m}: {len(studies):,} found")
    finally:
        if status_counts:
            totals = ", ".join(
                f"{status_counts[status]:,} {status.value}" for status in RetrievalStatus
            )
            typer.echo(f"Studies: {totals}. Instances queued for grading: {instance_count:,}.")
    if days := ", ".join(map(str, backfill_run.truncated_days)):
        raise MaculinkError(
            f"The archive's limit on C-FIND results may have hidden studies around {days}. "
            "Raise it there, and run this again."
        )
    if status_counts[RetrievalStatus.FAILED]:
        raise MaculinkError("Some studies are incomplete. Run this again to retry them.")
    if not status_counts:
        typer.echo(f"The archive holds no eye study from {first_day} to {last_day}.")
