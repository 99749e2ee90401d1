"""One installation: its settings, data directory, database and job queue."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Self

from sqlalchemy import URL
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.data_directory import DataDirectory, DiskStatus
from maculink.db import migrations
from maculink.db.engine import Database, DatabaseUnavailableError, parse_url
from maculink.db.revisions import list_known_revisions
from maculink.job_types import Job
from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.job_queue import JobQueue


class Site:
    """The constructor performs no I/O. `Site.open` also creates or migrates the site."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.data_directory = DataDirectory(config.data_dir)
        self.database = Database(
            parse_url(config.database_url.get_secret_value())
            if config.database_url
            else URL.create("sqlite", database=str(self.data_directory.database))
        )
        self.read = self.database.read
        self.write = self.database.write

    @classmethod
    def open(cls, config: Config) -> Self:
        """Return the site, with its data directory created and its schema current.

        Raises `MaculinkError` if the data directory or the database is unusable.
        """
        site = cls(config)
        try:
            revision = migrations.get_current_revision(site.database)
            site.data_directory.create()
            if revision != list_known_revisions()[-1]:
                site.migrate()
        except OSError as error:
            raise MaculinkError(
                f"Cannot use data_dir={config.data_dir}: {error.strerror}."
            ) from None
        return site

    def migrate(self) -> None:
        """Create or upgrade the queue's tables and the application's."""
        with migrations.lock_migrations(self.data_directory.root):
            if migrations.get_current_revision(self.database) is None:
                self.require_no_images()
            self.database.create()
            with self.database.translate_errors():
                self.queue.migrate()
            # Last, because its revision marks the site as initialized.
            migrations.upgrade_database(self.database)

    def require_no_images(self) -> None:
        """For a site with no database: raise `SchemaError` if it is not a new site."""
        if self.data_directory.has_images():
            raise migrations.SchemaError(
                f"{self.data_directory.root} holds images, but the database {self.database} is "
                "missing or empty. Correct database_url, or restore a backup."
            )

    @cached_property
    def queue(self) -> JobQueue:
        from maculink.job_queue import JobQueue  # slow to import, and most commands only read

        return JobQueue(self.database.url)

    @contextmanager
    def begin_file_transaction(self, files: Iterable[str]) -> Iterator[Session]:
        """Begin a write transaction that will reference the new `files`.

        If the database is unavailable, `files` are deleted so that retries do not fill the disk.
        They are kept if the commit itself fails, since it may still have taken effect.
        """
        is_committing = False
        try:
            with self.write() as session:
                yield session
                session.flush()
                is_committing = True
        except DatabaseUnavailableError:
            for file in () if is_committing else files:
                self.data_directory.delete_file(file)
            raise

    def enqueue(self, session: Session, job: Job) -> None:
        """Queue `job` in the caller's transaction."""
        self.queue.enqueue_job(session, job)

    def get_disk_status(self) -> DiskStatus:
        """Raises `OSError` if the data directory is unreachable."""
        return self.data_directory.get_disk_status(self.config.storage.reserve_mb)

    def has_free_space(self) -> bool:
        """Return whether both free space and free inodes exceed the reserve."""
        return not self.get_disk_status().is_full

    def close(self) -> None:
        if "queue" in vars(self):
            self.queue.close()
        self.database.engine.dispose()
