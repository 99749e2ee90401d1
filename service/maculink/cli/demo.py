"""`maculink demo`."""

import logging
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maculink.cli.options import create_output_directory
from maculink.cli.serve import install_stop_handler

if TYPE_CHECKING:
    from maculink.demo.runner import DemoSite
    from maculink.demo.samples import SampleStudy
    from maculink.worklist.listing import StudyListRow


def demo(
    manifest: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Send images from this training manifest.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the manifest's images.")] = 8,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Where the reports go, as PNG and PDF.")
    ] = Path("maculink-demo"),
    keep: Annotated[bool, typer.Option("--keep", help="Leave the worklist running.")] = False,
) -> None:
    """Send sample studies through a service and a PACS of its own, and show the results."""
    from maculink.cli.console import create_progress_display, show_progress
    from maculink.demo import samples as sample_builders
    from maculink.demo.runner import run_demo_site
    from maculink.domain.formatting import DISCLAIMER
    from maculink.logging_config import configure_logging

    configure_logging("demo", "text", logging.WARNING)
    create_output_directory(output_directory)
    with show_progress("Preparing the images"):
        samples = (
            sample_builders.build_manifest_studies(manifest, limit)
            if manifest
            else sample_builders.build_sample_studies()
            + sample_builders.build_treated_eye_studies()
        )

    with ExitStack() as stack:
        with create_progress_display() as progress:
            bar = progress.add_task("Starting the service", total=len(samples))
            roles = ["listener", "worker", *(["web"] if keep else [])]
            demo_site = stack.enter_context(run_demo_site(roles))
            progress.update(bar, description="Sending, grading and reporting")
            rows = demo_site.process_samples(
                samples, lambda count: progress.update(bar, completed=count)
            )
        _print_tables(rows, samples)
        print(DISCLAIMER)
        paths = demo_site.save_reports(rows, output_directory)
        object_count = sum(map(len, demo_site.pacs.received.values()))
        print(
            f"The PACS received {object_count} objects. {len(paths)} images and PDF reports "
            f"are in {output_directory}/."
        )
        if keep:
            _serve_until_interrupted(demo_site)


def _print_tables(rows: list[StudyListRow], samples: list[SampleStudy]) -> None:
    """Print single visits in worklist order, then the visits of a treated patient by date."""
    descriptions = {sample.identity.study_instance_uid: sample.description for sample in samples}
    treated_ids = {sample.identity.patient.id for sample in samples if sample.injected_eye}
    _print_table(
        "Worklist", [row for row in rows if row["patient_id"] not in treated_ids], descriptions
    )
    if treated_rows := [row for row in rows if row["patient_id"] in treated_ids]:
        treated_rows.sort(key=lambda row: row["visit_date"])
        _print_table("An eye under treatment", treated_rows, descriptions)


def _print_table(title: str, rows: list[StudyListRow], descriptions: dict[str, str]) -> None:
    from rich.console import Console
    from rich.table import Table

    from maculink.cli.console import build_text_cell, build_urgency_cell

    table = Table("No.", "Urgency", "Reason", "What was sent", title=title, show_lines=True)
    for row in rows:
        texts = (row["reason"], descriptions[row["study_instance_uid"]])
        table.add_row(
            str(row["id"]), build_urgency_cell(row["urgency"]), *map(build_text_cell, texts)
        )
    Console().print(table)


def _serve_until_interrupted(demo_site: DemoSite) -> None:
    from maculink.auth.accounts import create_user
    from maculink.demo.runner import USERNAME

    stop_event, password = install_stop_handler(), secrets.token_urlsafe(12)
    config = demo_site.site.config
    create_user(demo_site.site, USERNAME, password, "administrator")
    print(f"The worklist is at http://127.0.0.1:{config.web.port}")
    print(f"Log in as {USERNAME}, with the password {password}")
    print(f"Send more to {config.listener.ae_title} at 127.0.0.1:{config.listener.port}.")
    print("Ctrl-C stops the demo and removes its data.", flush=True)
    demo_site.supervisor.monitor_processes(until=stop_event.is_set)
