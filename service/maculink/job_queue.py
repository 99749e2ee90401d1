"""The durable priority queue. This is the only module that imports DBOS."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from typing import Literal

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import URL
from sqlalchemy.orm import Session

from maculink.db.engine import create_database_engine, set_idle_transaction_timeout
from maculink.job_types import Job, JobPriority, JobType
from maculink.logging_config import suppress_library_logs

QueueName = Literal["grading", "delivery"]

_APPLICATION_NAME = "maculink"
# DBOS would otherwise hash the source, and an upgrade would orphan unfinished jobs.
_APPLICATION_VERSION = "1"
_POLL_SECONDS = 0.05
_SLOT_RELEASE_SECONDS = 0.005
_ORPHAN_CHECK_SECONDS = 2
_MAX_DELAY_OF_DUE_JOB_SECONDS = 60
_PAGE_SIZE = 500
_UNFINISHED_STATUSES = ["PENDING", "ENQUEUED", "DELAYED"]
_FINISHED_STATUSES = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


@dataclass(frozen=True)
class QueuedJob:
    id: str
    job: Job
    owner: str | None
    """The name of the process that is running it."""
    delayed_until: float = 0
    """In seconds since the epoch; 0 unless the job is delayed."""


class JobQueue:
    def __init__(self, url: URL) -> None:
        suppress_library_logs()
        self._url = url
        self._engine = create_database_engine(url, synced=False)
        set_idle_transaction_timeout(self._engine)
        self._client = DBOSClient(
            system_database_engine=self._engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION_NAME,
            lazy=True,
            retry_connection_errors=False,
        )

    def migrate(self) -> None:
        DBOS.migrate(self._url.render_as_string(hide_password=False))

    def enqueue_job(self, session: Session, job: Job) -> None:
        """Queue `job` in the caller's transaction: it exists if and only if that commits."""
        options: EnqueueOptions = {
            "workflow_name": "job",
            "workflow_id": _get_workflow_id_prefix(job) + uuid.uuid4().hex,
            "queue_name": "grading",
            "app_version": _APPLICATION_VERSION,
            "priority": int(job.priority),
        }
        if job.task is JobType.DELIVER:
            options["queue_name"] = "delivery"
            options["queue_partition_key"] = job.subject
        if job.delay_seconds > 0:
            options["delay_seconds"] = job.delay_seconds
        self._client.enqueue_in_transaction(session, options, str(job.task), job.subject)

    def list_running_jobs(self) -> list[QueuedJob]:
        return self._list_jobs(["PENDING"])

    def list_unfinished_jobs(self) -> list[QueuedJob]:
        return self._list_jobs(_UNFINISHED_STATUSES)

    def find_missing_jobs(self, jobs: Iterable[Job]) -> list[Job]:
        """Return those of the due `jobs` that are not queued, without reading the whole queue.

        A job that is delayed by over a minute does not count as queued. DBOS stores an absolute
        start time, so after the clock is set back it would wait for the length of the jump.
        """
        latest_start = time.time() + _MAX_DELAY_OF_DUE_JOB_SECONDS
        missing = {_get_workflow_id_prefix(job): job for job in jobs}

        def discard_queued(queued_jobs: Iterable[QueuedJob]) -> None:
            for queued in queued_jobs:
                if queued.delayed_until <= latest_start:
                    missing.pop(_get_workflow_id_prefix(queued.job), None)

        if missing:
            discard_queued(self._list_jobs(_UNFINISHED_STATUSES, _PAGE_SIZE))
        for prefixes in batched(list(missing), _PAGE_SIZE, strict=False):
            discard_queued(self._list_jobs(_UNFINISHED_STATUSES, prefixes=list(prefixes)))
        return list(missing.values())

    def remove_jobs(self, queued_jobs: Sequence[QueuedJob]) -> None:
        if queued_jobs:
            self._client.delete_workflows([queued.id for queued in queued_jobs])

    def remove_finished_jobs(self) -> None:
        while finished := self._list_jobs(_FINISHED_STATUSES, _PAGE_SIZE):
            self.remove_jobs(finished)

    def close(self) -> None:
        self._client.destroy()
        self._engine.dispose()

    @contextmanager
    def run_consumer(
        self,
        queue_name: QueueName,
        owner: str,
        concurrency: int,
        run_job: Callable[[JobType, str], None],
        drain_seconds: int,
    ) -> Iterator[None]:
        """Run jobs in background threads. On exit, wait up to `drain_seconds` for running ones.

        DBOS is a singleton, so a process can call this only once.
        """
        DBOS(
            config={
                "name": _APPLICATION_NAME,
                "system_database_url": self._url.render_as_string(hide_password=False),
                "system_database_engine": self._engine,
                "application_version": _APPLICATION_VERSION,
                "executor_id": owner,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "enable_otlp": False,
                "log_level": "WARNING",
            }
        )

        running_ids: set[str | None] = set()

        @DBOS.step(name="run")
        def run_step(job_type: str, subject: str) -> None:
            running_ids.add(DBOS.workflow_id)
            try:
                run_job(JobType(job_type), subject)
            finally:
                running_ids.discard(DBOS.workflow_id)

        @DBOS.workflow(name="job")
        def run_workflow(job_type: str, subject: str) -> None:
            try:
                run_step(job_type, subject)
            finally:
                # Dequeue the next job as soon as this slot is free, not at the next poll.
                threading.Timer(_SLOT_RELEASE_SECONDS, DBOS.wake_queue, [queue_name]).start()

        self._client.register_queue(
            queue_name,
            worker_concurrency=concurrency,
            partition_concurrency=1 if queue_name == "delivery" else None,
            polling_interval_sec=_POLL_SECONDS,
            on_conflict="always_update",
        )
        DBOS.listen_queues([queue_name])
        DBOS.launch()
        stop_event = threading.Event()
        threading.Thread(
            target=self._remove_orphaned_jobs, args=(owner, running_ids, stop_event), daemon=True
        ).start()
        try:
            yield
        finally:
            stop_event.set()
            DBOS.destroy(workflow_completion_timeout_sec=drain_seconds)

    def _remove_orphaned_jobs(
        self, owner: str, running_ids: Set[str | None], stop_event: threading.Event
    ) -> None:
        """Remove jobs that the queue assigns to `owner` but that are not running, on two checks.

        DBOS leaves such a job when a full disk prevents it from recording the job's start or end.
        It would block its destination's deliveries permanently, or look like a hung grader.
        """
        previous_orphans: set[QueuedJob] = set()
        while not stop_event.wait(_ORPHAN_CHECK_SECONDS):
            with suppress(Exception):  # the database is unreachable, which DBOS already logs
                orphans = {
                    queued
                    for queued in self.list_running_jobs()
                    if queued.owner == owner and queued.id not in running_ids
                }
                self.remove_jobs(list(orphans & previous_orphans))
                previous_orphans = orphans

    def _list_jobs(
        self, statuses: list[str], limit: int | None = None, prefixes: list[str] | None = None
    ) -> list[QueuedJob]:
        queued_jobs = []
        for row in self._client.list_workflows(
            status=statuses,
            limit=limit,
            workflow_id_prefix=prefixes,
            load_input=False,
            load_output=False,
        ):
            job_type, subject, _ = row.workflow_id.split(":")
            job = Job(JobType(job_type), subject, JobPriority(row.priority or JobPriority.LIVE))
            owner = row.executor_id if row.status == "PENDING" else None
            delayed_until_ms = (row.delay_until_epoch_ms or 0) if row.status == "DELAYED" else 0
            queued_jobs.append(QueuedJob(row.workflow_id, job, owner, delayed_until_ms / 1000))
        return queued_jobs


def _get_workflow_id_prefix(job: Job) -> str:
    return f"{job.task}:{job.subject}:"
