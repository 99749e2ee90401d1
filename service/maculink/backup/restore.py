"""Restoring a backup into a site that holds no data."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from maculink.backup.files import copy_file, fsync_directories, has_checksum
from maculink.backup.manifest import Backup, BackupError, ProgressCallback, open_backup_database
from maculink.data_directory import DataDirectory
from maculink.db import migrations
from maculink.db.copy import clear_unused_database, copy_tables, require_revision
from maculink.db.heartbeats import require_stopped
from maculink.db.study_ids import skip_study_ids
from maculink.db.types import get_utc_now
from maculink.site import Site


@dataclass(frozen=True)
class RestoreResult:
    skipped_file_count: int
    """Damaged files that were not restored."""
    newer_image_count: int
    """Images in the data directory that the backup does not contain."""


def restore_backup(
    site: Site,
    backup: Backup,
    on_progress: ProgressCallback = lambda: None,
    *,
    skip_damaged: bool = False,
) -> RestoreResult:
    """Verify `backup`, restore it, and migrate it. `on_progress` is called twice for each file.

    The tables are restored last, in one transaction. A site with images and no database refuses
    to start, so an interrupted restore cannot be served and can be repeated.
    """
    directory = site.data_directory
    if directory.root.resolve().is_relative_to(backup.path.resolve()):
        raise BackupError("data_dir is inside the backup. Restore into a separate directory.")
    damaged_names = set(backup.verify(on_progress, skip_damaged=skip_damaged))
    backup_database = open_backup_database(backup.path)
    try:
        require_revision(backup_database)
        require_stopped(site.database)
        directory.create()
        with migrations.lock_migrations(directory.root):
            clear_unused_database(site.database)
            image_count = 0
            for name, checksum in backup.iter_checksums():
                path = directory.get_path(name)
                if name not in damaged_names and path != directory.database:
                    _restore_file(directory, backup, name, checksum)
                image_count += name.startswith("spool/") and path.exists()
                on_progress()
            fsync_directories(directory.root)
            site.database.create()
            copy_tables(backup_database, site.database)
    finally:
        backup_database.engine.dispose()
    site.migrate()
    with site.write() as session:
        skip_study_ids(session, get_utc_now() - backup.manifest.made_at)
    total_image_count = sum(1 for _ in directory.root.glob("spool/*/*"))
    return RestoreResult(len(damaged_names), total_image_count - image_count)


def _restore_file(directory: DataDirectory, backup: Backup, name: str, checksum: str) -> None:
    target, temporary_file = directory.get_path(name), directory.incoming / uuid.uuid4().hex
    if has_checksum(target, checksum):
        return
    if copy_file(backup.path / name, temporary_file) != checksum:
        raise BackupError(f"{backup.path / name} changed while it was being restored.")
    if target.exists():
        _move_file(target, directory.get_path(f"unclaimed/{temporary_file.name}-{target.name}"))
    _move_file(temporary_file, target)


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    source.rename(target)
