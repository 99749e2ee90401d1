"""Collects a good copy of each file into a new backup, from the site or from an earlier backup.

Stored files never change, so a difference from a verified earlier copy is damage. If any good copy
of a file exists, the new backup contains one, and deleting older backups loses nothing.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from enum import Enum
from pathlib import Path

from maculink.backup.files import copy_file, has_checksum
from maculink.backup.manifest import (
    CHECKSUMS_FILE_NAME,
    Backup,
    BackupError,
    ProgressCallback,
    is_valid_copy,
)
from maculink.dicom.digest import is_file_intact
from maculink_models.runtime.bundle import Bundle, BundleError


class FileProblem(Enum):
    """What is wrong with a file in the data directory."""

    RECOVERED = "damaged or missing; the backup has a good copy from an earlier backup"
    DAMAGED = "damaged; no backup has a good copy"
    LOST = "missing; no backup has a copy"


class FileCollector:
    def __init__(
        self,
        data_root: Path,
        staging_path: Path,
        earlier_paths: Sequence[Path],
        on_progress: ProgressCallback,
    ) -> None:
        """`earlier_paths` are the existing backups, oldest first."""
        self._data_root, self._staging_path = data_root, staging_path
        self._earlier_paths, self._on_progress = earlier_paths, on_progress
        self.file_count = 0

    @contextmanager
    def open_checksum_list(self) -> Iterator[FileCollector]:
        """The other methods must be called inside this context."""
        # A temporary database, since a large site's lists would not fit in memory.
        with (
            closing(sqlite3.connect("")) as self._index,
            (self._staging_path / CHECKSUMS_FILE_NAME).open("w", encoding="utf-8") as self._list,
        ):
            self._index.execute("CREATE TABLE copies (name TEXT, backup INTEGER, checksum TEXT)")
            for index, path in enumerate(self._earlier_paths):
                with suppress(BackupError):  # a damaged backup does not prevent a new one
                    checksums = Backup.open(path).iter_checksums()
                    rows = ((name, index, checksum) for name, checksum in checksums)
                    self._index.executemany("INSERT INTO copies VALUES (?, ?, ?)", rows)
            self._index.execute("CREATE INDEX by_name ON copies (name, backup)")
            yield self

    def collect_file(self, name: str, dataset_digest: str | None = None) -> FileProblem | None:
        """Add an image or report. `dataset_digest` is the stored digest of an instance."""
        source, target = self._data_root / name, self._create_target_path(name)
        for earlier_copy, checksum in self._iter_earlier_copies(name):
            if is_valid_copy(earlier_copy, checksum, dataset_digest):
                try:
                    target.hardlink_to(earlier_copy)
                except OSError:  # this file system has no hard links
                    copy_file(earlier_copy, target)
                self.record_checksum(name, checksum)
                return None if has_checksum(source, checksum) else FileProblem.RECOVERED
        try:
            self.record_checksum(name, copy_file(source, target))
        except FileNotFoundError:
            if source.exists():
                raise
            return FileProblem.LOST
        is_damaged = dataset_digest and not is_file_intact(target, dataset_digest)
        return FileProblem.DAMAGED if is_damaged else None

    def collect_bundle(self, name: str) -> FileProblem | None:
        """Add the bundle directory `name`, from the first source where it matches its checksum."""
        for root in (self._data_root, *reversed(self._earlier_paths)):
            with suppress(BundleError):
                Bundle.open(root / name)
                self._copy_directory(root, name)
                return None if root == self._data_root else FileProblem.RECOVERED
        self._copy_directory(self._data_root, name)
        return FileProblem.DAMAGED if (self._data_root / name).exists() else FileProblem.LOST

    def record_checksum(self, name: str, checksum: str) -> None:
        self._list.write(f"{checksum}  {name}\n")
        self.file_count += 1
        self._on_progress()

    def _copy_directory(self, root: Path, directory_name: str) -> None:
        for name in list_file_names(root, directory_name):
            self.record_checksum(name, copy_file(root / name, self._create_target_path(name)))

    def _create_target_path(self, name: str) -> Path:
        if not name.isprintable():
            raise BackupError(f"The file name {name!r} has a non-printable character. Rename it.")
        target = self._staging_path / name
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return target

    def _iter_earlier_copies(self, name: str) -> Iterator[tuple[Path, str]]:
        query = "SELECT backup, checksum FROM copies WHERE name = ? ORDER BY backup DESC"
        for index, checksum in self._index.execute(query, [name]).fetchall():
            yield self._earlier_paths[index] / name, checksum


def list_file_names(root: Path, directory_name: str) -> list[str]:
    """Return the files at any depth under `root / directory_name`, relative to `root`."""
    paths = sorted((root / directory_name).rglob("*"))
    return [path.relative_to(root).as_posix() for path in paths if path.is_file()]
