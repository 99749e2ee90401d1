"""One backup on disk: a data directory with an SQLite database, a checksum list and a manifest.

The manifest is written last and holds the checksum of the list, so it covers every file.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import AwareDatetime, BaseModel, ValidationError
from sqlalchemy import URL

from maculink.backup.files import has_checksum
from maculink.backup.references import find_dataset_digest
from maculink.data_directory import DataDirectory
from maculink.db.engine import Database
from maculink.dicom.digest import is_file_intact
from maculink_models.errors import MaculinkError

MANIFEST_FILE_NAME = "backup.json"
CHECKSUMS_FILE_NAME = "SHA256SUMS"
NAME_FORMAT = "maculink-%Y-%m-%d-%H%M%SZ"
_NAME_PATTERN = "maculink-????-??-??-??????Z"

ProgressCallback = Callable[[], object]
"""Called once for each processed file."""


class BackupError(MaculinkError):
    pass


class BackupManifest(BaseModel, frozen=True):
    """The field names are the keys of `backup.json`."""

    made_at: AwareDatetime
    maculink: str
    studies: int
    files: int
    lost_files: int
    """The number of referenced files that neither the site nor an earlier backup had."""
    checksum: str


@dataclass(frozen=True)
class Backup:
    path: Path
    manifest: BackupManifest

    @classmethod
    def open(cls, path: Path) -> Self:
        """Raises `BackupError` if the manifest is missing or invalid."""
        try:
            content = (path / MANIFEST_FILE_NAME).read_bytes()
            return cls(path, BackupManifest.model_validate_json(content))
        except FileNotFoundError, ValidationError:
            raise _build_damage_error(path, MANIFEST_FILE_NAME) from None

    @classmethod
    def find(cls, path: Path) -> Self:
        """Open the backup at `path`, or the newest backup in the directory `path`."""
        if (path / MANIFEST_FILE_NAME).exists():
            return cls.open(path)
        if paths := list_backups(path):
            return cls.open(paths[-1])
        raise BackupError(f"There is no finished backup in {path}.")

    def iter_checksums(self) -> Iterator[tuple[str, str]]:
        """Yield each file's name and checksum. Raises `BackupError` if the list is damaged."""
        if not has_checksum(self.path / CHECKSUMS_FILE_NAME, self.manifest.checksum):
            raise _build_damage_error(self.path, CHECKSUMS_FILE_NAME)
        with (self.path / CHECKSUMS_FILE_NAME).open(encoding="utf-8") as lines:
            for line in lines:
                checksum, _, name = line.rstrip("\n").partition("  ")
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise _build_damage_error(self.path, CHECKSUMS_FILE_NAME)
                yield name, checksum

    def verify(
        self, on_progress: ProgressCallback = lambda: None, *, skip_damaged: bool = False
    ) -> list[str]:
        """Check every file against its checksum, and every instance against its stored digest.

        Raises `BackupError` for any damage. With `skip_damaged`, the names of damaged images and
        reports are returned instead.
        """
        for name, checksum in self.iter_checksums():
            if not is_shared(name):
                if not has_checksum(self.path / name, checksum):
                    raise _build_damage_error(self.path, name)
                on_progress()
        damaged_names = list(self._iter_damaged_shared_files(on_progress))
        if damaged_names and not skip_damaged:
            other_count = len(damaged_names) - 1
            others = f"So have {other_count:,} more files. " if other_count else ""
            advice = "Other backups may share the damage: --skip-damaged restores all the rest."
            raise _build_damage_error(self.path, damaged_names[0], others + advice)
        return damaged_names

    def _iter_damaged_shared_files(self, on_progress: ProgressCallback) -> Iterator[str]:
        database = open_backup_database(self.path)
        try:
            with database.read() as session:
                for name, checksum in self.iter_checksums():
                    if is_shared(name):
                        digest = find_dataset_digest(session, name)
                        if not is_valid_copy(self.path / name, checksum, digest):
                            yield name
                        on_progress()
        finally:
            database.engine.dispose()


def is_valid_copy(path: Path, checksum: str, dataset_digest: str | None) -> bool:
    """The checksum shows damage since the backup, and the digest shows damage before it."""
    return has_checksum(path, checksum) and (
        dataset_digest is None or is_file_intact(path, dataset_digest)
    )


def is_shared(name: str) -> bool:
    """Return whether backups hard-link this file. Each has its own database and bundles."""
    return name.startswith(("spool/", "reports/", "unclaimed/"))


def list_backups(backup_directory: Path) -> list[Path]:
    """Return the paths of the finished backups, oldest first."""
    return sorted(backup_directory.glob(_NAME_PATTERN))


def open_backup_database(backup_path: Path) -> Database:
    return Database(URL.create("sqlite", database=str(DataDirectory(backup_path).database)))


def _build_damage_error(
    backup_path: Path, name: str, advice: str = "Use another one."
) -> BackupError:
    return BackupError(
        f"The backup {backup_path} is damaged: {name} is missing or has changed. {advice}"
    )
