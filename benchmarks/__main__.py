"""Run on an idle machine, with DCMTK and Orthanc installed."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import commands, grading, intake, pages, round_trip
from benchmarks.inputs import Inputs
from benchmarks.timing import print_measurement


def _benchmark_pages(_: Inputs, directory: Path) -> None:
    for name, seconds in pages.measure_page_times(directory).items():
        print_measurement(f"Page, {name}", seconds * 1000, "ms")


_PARTS = {
    "grading": grading.benchmark_grading,
    "path": round_trip.benchmark_round_trip,
    "scaling": round_trip.benchmark_scaling,
    "intake": intake.benchmark_intake,
    "commands": commands.benchmark_commands,
    "pages": _benchmark_pages,
    "backlog": intake.benchmark_backlog,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(_PARTS)}")
parser.add_argument("--bscans", type=Path, help="a directory with the 49 B-scans of a real volume")
parser.add_argument("--baseline", type=Path, help="the maculink executable of another release")
options = parser.parse_args()
if unknown := set(options.parts) - set(_PARTS):
    parser.error(f"there is no part {unknown.pop()}")
inputs = Inputs.load(options.bscans, options.baseline)
for part in options.parts or _PARTS:
    print(f"\n# {part}", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        _PARTS[part](inputs, Path(temporary_directory))
