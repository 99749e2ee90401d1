"""`maculink export`."""

import sys
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from maculink.cli.options import ConfigFile, get_operator_name, open_site
from maculink_models.errors import MaculinkError

VisitDateOption = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="A visit date.")
]


def export(
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", dir_okay=False, help="Default: standard output."),
    ] = None,
    since: VisitDateOption = None,
    until: VisitDateOption = None,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="A row for each decision, not for each study.")
    ] = False,
    manifest: Annotated[
        bool, typer.Option("--manifest", help="Clinicians' labels as a manifest for `train`.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Write results and clinicians' decisions as CSV."""
    from maculink.worklist.csv_export import export_csv

    if any(day and not 1900 < day.year < 2999 for day in (since, until)):
        raise MaculinkError("--since and --until must be between the years 1901 and 2998.")
    if since and until and since > until:
        raise MaculinkError("--since is later than --until.")
    if output_path and not output_path.parent.is_dir():
        raise MaculinkError(f"The directory {output_path.parent} does not exist.")
    if manifest and decisions:
        raise MaculinkError("Give either --manifest or --decisions.")
    site = open_site(config)
    first_date, last_date = (day.date() if day else None for day in (since, until))
    chunks: Iterable[bytes]
    if manifest:
        from maculink.quality.training_manifest import export_training_manifest

        chunks = [export_training_manifest(site, get_operator_name(), first_date, last_date)]
    else:
        chunks = export_csv(site, get_operator_name(), first_date, last_date, decisions=decisions)
    if output_path is None:
        sys.stdout.buffer.writelines(chunks)
    elif output_path.exists() and not output_path.is_file():
        # A pipe or a device must not be replaced.
        with output_path.open("wb") as stream:
            stream.writelines(chunks)
    else:
        _write_atomically(output_path.resolve(), chunks)


def _write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Write to a temporary file and rename it, so that a failure leaves `path` unchanged."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
        temporary_path.replace(path)
