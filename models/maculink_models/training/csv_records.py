"""Reading of label files as spreadsheets save them."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from maculink_models.errors import MaculinkError

BINARY_GRADES = range(2)
_LABEL_SPELLINGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class ManifestError(MaculinkError):
    pass


@dataclass(frozen=True)
class CsvRecord:
    """One row of a label file."""

    location: str
    """The file and the row as a spreadsheet numbers it, for messages."""
    cells: dict[str, str]
    """Every cell, stripped, under its column's name in lower case."""

    def build_error(self, cause: str) -> ManifestError:
        """Return an error with `cause` that names this row."""
        return ManifestError(f"{self.location}: {cause}")

    def get_number(self, column: str) -> float | None:
        """Return a positive measurement, or None if the cell is blank or absent."""
        if not (text := self.cells.get(column, "")):
            return None
        value = _parse_number(text)
        if not 0 < value < math.inf:
            raise self.build_error(
                f"{column} is {text!r}. Write a number above 0, or leave it blank."
            )
        return value

    def get_label(self, column: str, scale: range = BINARY_GRADES) -> int | None:
        """Return a grade within `scale`, or None if the cell is blank or absent."""
        if not (text := self.cells.get(column, "")):
            return None
        value = _parse_number(_LABEL_SPELLINGS.get(text.casefold(), text))
        if value not in scale:
            allowed = "0 or 1" if scale == BINARY_GRADES else f"{scale[0]} to {scale[-1]}"
            raise self.build_error(f"{column} is {text!r}. Write {allowed}, or blank for unknown.")
        return int(value)

    def get_path(self, directory: Path, column: str = "path") -> Path:
        """Return the path in `column`, which is absolute or relative to `directory`."""
        return directory / self.cells[column].replace("\\", "/")


def read_csv_records(
    path: Path, key_columns: Sequence[str] = ("path",)
) -> tuple[list[str], Iterator[CsvRecord]]:
    """Return the column names and the rows of the CSV file `path`.

    The header is the first row that names one of `key_columns`. Raises `ManifestError`, here or
    during iteration, if the file is unreadable or malformed.
    """
    try:
        header, rows = _find_header(path, path.read_text(encoding="utf-8-sig"), key_columns)
    except OSError as error:
        raise ManifestError(f"Cannot read the manifest {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ManifestError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise ManifestError(f"{path} is not a CSV file: {error}.") from error
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ManifestError(f"{path} has two columns named {name}. Remove one.")
    return header, _iter_records(path, header, rows)


def _find_header(
    path: Path, text: str, key_columns: Sequence[str]
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the numbered rows below it, for the first separator that gives one."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = enumerate(reader, 1)
        for _, row in rows:
            if set(key_columns) & set(header := _normalize_names(row)):
                return header, list(rows)
    raise ManifestError(f"{path} has no header row with a column named {' or '.join(key_columns)}.")


def _iter_records(
    path: Path, header: list[str], rows: Sequence[tuple[int, list[str]]]
) -> Iterator[CsvRecord]:
    column_count = max(index for index, name in enumerate(header, 1) if name)
    for row_number, row in rows:
        cells, location = [cell.strip() for cell in row], f"{path}, row {row_number}"
        if not any(cells) or _normalize_names(cells) == header:
            continue
        if len(cells) < column_count or any(cells[len(header) :]):
            raise ManifestError(
                f"{location}: {len(cells)} cells under {column_count} columns. "
                "Give each column one cell, and quote a cell that holds the separator."
            )
        yield CsvRecord(location, dict(zip(header, cells, strict=False)))


def _normalize_names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.casefold().replace("-", " ").split()) for cell in cells]


def _parse_number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
