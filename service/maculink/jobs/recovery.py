"""Recovery: queue again the work that the tables show as unfinished and no live process owns."""

import logging

from maculink.db import heartbeats
from maculink.job_types import Job, JobType
from maculink.outbox.attempts import list_due_destinations
from maculink.site import Site
from maculink.studies.backlog import list_due_jobs

log = logging.getLogger(__name__)


def requeue_unfinished_jobs(site: Site) -> None:
    """Queue every due job that is missing. Several hosts may run this: jobs are idempotent."""
    running_jobs = site.queue.list_running_jobs()
    with site.read() as session:
        live_names = {process.name for process in heartbeats.list_live_processes(session)}
    site.queue.remove_jobs([queued for queued in running_jobs if queued.owner not in live_names])
    site.queue.remove_finished_jobs()

    with site.read() as session:
        due_jobs = list_due_jobs(session, site.config)
        due_jobs += [Job(JobType.DELIVER, name) for name in list_due_destinations(session)]
    if missing_jobs := site.queue.find_missing_jobs(due_jobs):
        with site.write() as session:
            for job in missing_jobs:
                site.enqueue(session, job)
        log.debug("Queued unfinished work again", extra={"jobs": len(missing_jobs)})


def delete_expired_heartbeats(site: Site) -> None:
    with site.write() as session:
        heartbeats.delete_expired_heartbeats(session)
