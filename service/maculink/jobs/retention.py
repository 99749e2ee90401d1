"""The tasks that delete or move stored files. They measure age by `get_trusted_time`."""

import logging
import shutil
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import batched
from pathlib import Path

from maculink.db.clock import get_trusted_time
from maculink.site import Site
from maculink.studies import stored_files

log = logging.getLogger(__name__)

_ABANDONED_AFTER_SECONDS = 3600
_BATCH_SIZE = 1000


def delete_expired_images(site: Site, current_time: datetime | None = None) -> int:
    """Delete the images of old, delivered and reviewed studies. Return the number of files.

    Grades and Structured Reports are kept.
    """
    retention_days = site.config.storage.retention_days
    if retention_days is None:
        return 0
    cutoff = (current_time or _get_current_time(site)) - timedelta(days=retention_days)
    with site.read() as session:
        study_ids = stored_files.list_expired_studies(session, cutoff)
    file_count = 0
    for study_id in study_ids:
        with site.write() as session:
            names = stored_files.release_expired_files(session, site.config, study_id, cutoff)
        for name in names:
            site.data_directory.delete_file(name)
        file_count += len(names)
    if file_count:
        log.info("Retention removed images", extra={"files": file_count})
    return file_count


def delete_abandoned_uploads(site: Site) -> None:
    """Delete the partial files of killed processes. No sender was told that they were stored."""
    current_time = _get_current_time(site)
    for path in site.data_directory.incoming.iterdir():
        with suppress(FileNotFoundError):
            if not _is_abandoned(path, current_time):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def move_orphaned_files(site: Site) -> int:
    """Move stored files with no database record to `unclaimed/`. Return their number.

    A crash before a commit leaves such a file. So does restoring an older database, and then they
    are patients' only copies, so they are never deleted.
    """
    root, current_time, file_count = site.data_directory.root, _get_current_time(site), 0
    for directory in (*root.glob("spool/??"), *root.glob("reports/??")):
        names = [path.relative_to(root).as_posix() for path in directory.iterdir()]
        for batch in batched(names, _BATCH_SIZE, strict=False):
            with site.read() as session:
                orphans = set(batch) - stored_files.find_referenced_files(session, batch)
            for path in map(site.data_directory.get_path, orphans):
                with suppress(FileNotFoundError):
                    if _is_abandoned(path, current_time):
                        (root / "unclaimed").mkdir(exist_ok=True)
                        path.rename(root / "unclaimed" / f"{directory.parent.name}-{path.name}")
                        file_count += 1
    if file_count:
        log.warning("Moved orphaned files to unclaimed/", extra={"files": file_count})
    return file_count


def _get_current_time(site: Site) -> datetime:
    horizon = timedelta(days=site.config.storage.retention_days or 1)
    return get_trusted_time(site.database, horizon)


def _is_abandoned(path: Path, current_time: datetime) -> bool:
    # Use ctime, since a copied file can keep an old mtime.
    return current_time.timestamp() - path.stat().st_ctime > _ABANDONED_AFTER_SECONDS
