"""Backing up a site while it runs.

A snapshot of the tables is copied first. A file reaches the disk before any row references it and
never changes, so the files that the snapshot references can be collected afterwards.
"""

import fcntl
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from maculink.backup import references
from maculink.backup.collector import FileCollector, FileProblem, list_file_names
from maculink.backup.files import compute_checksum, fsync_directories
from maculink.backup.manifest import (
    CHECKSUMS_FILE_NAME,
    MANIFEST_FILE_NAME,
    NAME_FORMAT,
    Backup,
    BackupError,
    BackupManifest,
    ProgressCallback,
    list_backups,
    open_backup_database,
)
from maculink.data_directory import DataDirectory, fsync_path
from maculink.db.copy import copy_tables, list_table_names, require_revision
from maculink.db.engine import Database
from maculink.db.types import get_utc_now
from maculink.site import Site

_STAGING_DIRECTORY_NAME = "maculink-unfinished"


@dataclass(frozen=True)
class CreatedBackup(Backup):
    problems: dict[str, FileProblem]
    """The damaged or missing files of the data directory, by name."""


def create_backup(
    site: Site,
    backup_directory: Path,
    keep: int | None = None,
    on_progress: ProgressCallback = lambda: None,
) -> CreatedBackup:
    """Add a backup to `backup_directory`, then delete all but the newest `keep`.

    The site is only read, and is not migrated. Raises `BackupError` or `DatabaseCopyError`.
    """
    root = site.data_directory.root
    require_revision(site.database)
    if not root.is_dir():
        raise BackupError(f"There is no data directory {root}. Check data_dir.")
    if backup_directory.resolve().is_relative_to(root.resolve()):
        raise BackupError(
            f"{backup_directory} is inside the data directory. Choose one on another disk."
        )
    backup_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _lock_backup_directory(backup_directory):
        earlier_paths = list_backups(backup_directory)
        with _create_staging_directory(backup_directory) as staging_path:
            collector = FileCollector(root, staging_path, earlier_paths, on_progress)
            manifest, problems = _write_backup(site, staging_path, collector)
            fsync_directories(staging_path)
            name = _generate_backup_name(manifest.made_at, earlier_paths)
            path = staging_path.rename(backup_directory / name)
        fsync_path(backup_directory)
        if keep:
            surplus_paths = earlier_paths[: max(0, len(earlier_paths) + 1 - keep)]
            _prune_backups(surplus_paths, manifest)
    return CreatedBackup(path, manifest, problems)


def _write_backup(
    site: Site, staging_path: Path, collector: FileCollector
) -> tuple[BackupManifest, dict[str, FileProblem]]:
    made_at, database_file = get_utc_now(), DataDirectory(staging_path).database
    database_file.touch(mode=0o600)
    snapshot = open_backup_database(staging_path)
    try:
        study_count = copy_tables(site.database, snapshot)["studies"]
        with collector.open_checksum_list():
            problems = _collect_referenced_files(site, snapshot, collector)
            problems |= _collect_bundles(site, snapshot, collector)
            for name in list_file_names(site.data_directory.root, "unclaimed"):
                collector.collect_file(name)
            collector.record_checksum(database_file.name, compute_checksum(database_file))
    finally:
        snapshot.engine.dispose()
    manifest = BackupManifest(
        made_at=made_at,
        maculink=version("maculink"),
        studies=study_count,
        files=collector.file_count,
        lost_files=list(problems.values()).count(FileProblem.LOST),
        checksum=compute_checksum(staging_path / CHECKSUMS_FILE_NAME),
    )
    fsync_path(staging_path / CHECKSUMS_FILE_NAME)
    (staging_path / MANIFEST_FILE_NAME).write_text(manifest.model_dump_json(indent=2) + "\n")
    fsync_path(staging_path / MANIFEST_FILE_NAME)
    return manifest, problems


def _collect_referenced_files(
    site: Site, snapshot: Database, collector: FileCollector
) -> dict[str, FileProblem]:
    table_names, problems = list_table_names(require_revision(snapshot)), {}
    with snapshot.write() as session:
        results = [
            (reference, problem)
            for reference in references.iter_file_references(session, table_names)
            if (problem := collector.collect_file(reference.name, reference.dataset_digest))
        ]
        for reference, problem in results:
            if references.is_still_referenced(site.database, reference):
                problems[reference.name] = problem
            elif problem is FileProblem.LOST:  # retention deleted it after the snapshot
                references.clear_reference(session, reference)
    return problems


def _collect_bundles(
    site: Site, snapshot: Database, collector: FileCollector
) -> dict[str, FileProblem]:
    with snapshot.read() as session:
        versions = references.list_activated_versions(session)
    versions |= {path.name for path in site.data_directory.bundles.glob("*/")}
    names = (f"bundles/{bundle_version}" for bundle_version in sorted(versions))
    return {name: problem for name in names if (problem := collector.collect_bundle(name))}


def _generate_backup_name(made_at: datetime, earlier_paths: Sequence[Path]) -> str:
    """Names sort by age, even within one second or after the clock was set back."""
    if earlier_paths:
        newest_time = datetime.strptime(earlier_paths[-1].name, NAME_FORMAT).replace(tzinfo=UTC)
        made_at = max(made_at, newest_time + timedelta(seconds=1))
    return made_at.strftime(NAME_FORMAT)


def _prune_backups(surplus_paths: Sequence[Path], newest: BackupManifest) -> None:
    for path in surplus_paths:
        # Studies are never deleted, so fewer than before means that the site was lost and reset.
        with suppress(BackupError):
            backup = Backup.open(path)
            # Its files were not considered for the new backup if its checksum list is damaged.
            next(backup.iter_checksums(), None)
            if backup.manifest.studies <= newest.studies:
                _remove_backup_directory(path.rename(path.with_name(_STAGING_DIRECTORY_NAME)))


@contextmanager
def _create_staging_directory(backup_directory: Path) -> Iterator[Path]:
    staging_path = backup_directory / _STAGING_DIRECTORY_NAME
    _remove_backup_directory(staging_path)
    staging_path.mkdir(mode=0o700)
    try:
        yield staging_path
    finally:
        _remove_backup_directory(staging_path)


def _remove_backup_directory(path: Path) -> None:
    if path.exists():
        (path / MANIFEST_FILE_NAME).unlink(missing_ok=True)
        shutil.rmtree(path)


@contextmanager
def _lock_backup_directory(backup_directory: Path) -> Iterator[None]:
    with (backup_directory / "maculink.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackupError(f"Another backup is being written to {backup_directory}.") from None
        yield
