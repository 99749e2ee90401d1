"""Labelled public images, which are kept outside the repository."""

import csv
import os
from pathlib import Path

import pytest

IMAGE_DIRECTORY = Path(
    os.environ.get("MACULINK_TEST_IMAGES", Path(__file__).parents[3] / "shared/data")
)
HAS_REAL_IMAGES = (IMAGE_DIRECTORY / "oct.csv").is_file()

needs_real_images = pytest.mark.skipif(
    not HAS_REAL_IMAGES, reason="MACULINK_TEST_IMAGES names no images"
)


def list_real_images(kind, **filters):
    """Return the rows of oct.csv or fundus.csv that match `filters`, with absolute paths."""
    with (IMAGE_DIRECTORY / f"{kind}.csv").open(newline="") as manifest:
        rows = [row for row in csv.DictReader(manifest) if filters.items() <= row.items()]
    return [row | {"path": IMAGE_DIRECTORY / row["path"]} for row in rows]
