"""`maculink grade`."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from maculink.cli.options import (
    AsJson,
    ConfigFile,
    create_graders,
    create_output_directory,
)
from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.grading.batch import FileResult
    from maculink.imaging.loader import ImageFileOptions
    from maculink_models.types import OctGrade


def grade(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or directories.")],
    as_json: AsJson = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write each study's DICOM report here."),
    ] = None,
    mask_directory: Annotated[
        Path | None,
        typer.Option("--masks", metavar="DIR", help="Write each OCT's fluid masks here, as TIFF."),
    ] = None,
    kind: Annotated[
        Literal["oct", "fundus"] | None,
        typer.Option(
            "--as",
            case_sensitive=False,
            help="What the JPEG, PNG and TIFF files show. oct means a Spectralis B-scan.",
        ),
    ] = None,
    eye: Annotated[
        str | None, typer.Option(metavar="R|L", help="The eye that those files show.")
    ] = None,
    scan_width_mm: Annotated[
        float | None,
        typer.Option(
            metavar="MM", help="The width of those B-scans: 5.9, or 8.8 at 768 and 1536 columns."
        ),
    ] = None,
    bundle_names: Annotated[
        list[str] | None,
        typer.Option(
            "--bundle", metavar="NAME|DIR", help="Grade with this bundle. Give one for each kind."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    config: ConfigFile = None,
) -> None:
    """Grade DICOM files, Heidelberg exports (E2E, VOL, XML) or image files, with no service."""
    from maculink.cli.console import show_progress
    from maculink.grading.batch import grade_files
    from maculink.grading.input_files import find_files

    file_options = _parse_file_options(kind, eye, scan_width_mm)
    files = find_files(paths)
    graders = create_graders(config, bundle_names or [], device)
    for directory in filter(None, (output_directory, mask_directory)):
        create_output_directory(directory)

    with show_progress("Grading", len(files)) as advance_progress:
        file_numbers = count(1)

        def report_progress() -> None:
            advance_progress()
            if (graded_count := next(file_numbers)) % 100 == 0 and not sys.stderr.isatty():
                print(f"Graded {graded_count} of {len(files)} files", file=sys.stderr)

        results = grade_files(
            files,
            graders,
            file_options=file_options,
            output_directory=output_directory,
            mask_directory=mask_directory,
            on_graded=report_progress,
        )
        if as_json:
            for result in results:
                print(json.dumps(result.to_json()), flush=True)
            return
        rows = [_format_row(result) for result in results]
    _print_table(rows)
    if output_directory:
        print(f"Reports are in {output_directory}.")
    if mask_directory:
        print(f"Masks are in {mask_directory}.")


def _parse_file_options(
    kind: str | None, eye: str | None, scan_width_mm: float | None
) -> ImageFileOptions | None:
    from maculink.dicom.metadata import LATERALITY_CODES
    from maculink.imaging.loader import ImageFileOptions
    from maculink_models.types import Kind

    if scan_width_mm is not None and kind != "oct":
        raise MaculinkError("--scan-width-mm goes with --as oct. A DICOM file gives its own scale.")
    if scan_width_mm is not None and not 2 <= scan_width_mm <= 20:
        raise MaculinkError(
            f"--scan-width-mm is from 2 to 20, not {scan_width_mm:g}. A 20 degree scan is 5.9."
        )
    if eye is not None and kind is None:
        raise MaculinkError("--eye goes with --as. A DICOM file names its own eye.")
    if eye is not None and eye.upper() not in LATERALITY_CODES:
        raise MaculinkError(f"--eye is R or L, not {eye!r}.")
    if kind is None:
        return None
    return ImageFileOptions(Kind(kind), LATERALITY_CODES.get((eye or "").upper()), scan_width_mm)


def _format_row(result: FileResult) -> tuple[str, ...]:
    from maculink.domain.formatting import build_finding_rows

    acquisition = result.acquisition
    is_graded = acquisition.status == "graded"
    rows = build_finding_rows([acquisition]) if is_graded else []
    findings = [f"{row.label}: {row.status} ({row.score})" for row in rows if row.score]
    if acquisition.areds_step:
        findings.append(f"AREDS step {acquisition.areds_step}")
    return (
        str(result.path) + (f" (series {result.series_id})" if result.series_id else ""),
        acquisition.kind or "",
        acquisition.eye or "",
        result.urgency or "",
        result.explanation if is_graded else f"{acquisition.status}: {result.explanation}",
        "\n".join([*findings, *_iter_measurement_lines(acquisition.oct)]),
    )


def _iter_measurement_lines(grade: OctGrade | None) -> Iterator[str]:
    from maculink.domain.findings import FLUID_DEFINITIONS

    if grade and grade.measurement_withheld_reason:
        yield f"Not measured: {grade.measurement_withheld_reason}"
    if grade is None or (measurements := grade.measurements) is None:
        return
    for fluid in FLUID_DEFINITIONS:
        volume_nl, area_mm2 = (
            getattr(measurements, f"{fluid.key}_{unit}") for unit in ("nl", "mm2")
        )
        amount = f"{area_mm2:.2f} mm²" if volume_nl is None else f"{volume_nl:.0f} nL"
        yield f"{fluid.abbreviation} {amount}"
    if measurements.thickness_um.central:
        yield f"Central thickness {measurements.thickness_um.central} µm"


def _print_table(rows: Iterable[tuple[str, ...]]) -> None:
    from rich.table import Column, Table

    from maculink.cli.console import build_text_cell, build_urgency_cell, print_table
    from maculink.domain.formatting import DISCLAIMER

    short_columns = (Column(name, no_wrap=True) for name in ("Kind", "Eye", "Urgency"))
    table = Table("File", *short_columns, "Reason", "Findings (threshold 50)", box=None)
    counts: Counter[str] = Counter()
    for path, kind, eye, urgency, reason, findings in rows:
        counts[urgency or "skipped"] += 1
        table.add_row(
            build_text_cell(path),
            kind,
            eye,
            build_urgency_cell(urgency),
            build_text_cell(reason),
            findings,
        )
    print_table(table)
    order = ("urgent", "review", "routine", "none", "skipped")
    print("\nFiles: " + ", ".join(f"{counts[name]} {name}" for name in order if counts[name]) + ".")
    print(DISCLAIMER)
