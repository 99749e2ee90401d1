"""Runs a site's grading jobs in this process, on synthetic scans with the shipped bundles."""

import functools
import shutil
import uuid

from maculink.demo import datasets, synthetic_oct
from maculink.demo.scan_patterns import build_radial_lines
from maculink.dicom.digest import compute_dataset_digest
from maculink.dicom.header import read_header
from maculink.domain.results import Eye
from maculink.grading.graders import Graders
from maculink.job_types import JobType
from maculink.jobs.recovery import requeue_unfinished_jobs
from maculink.jobs.worker import GradingWorker
from maculink.studies.ingest import ReceivedInstance, ingest_instance
from maculink_models.runtime.bundle import Bundle, open_default_bundle
from maculink_models.types import Kind


@functools.cache
def _generate_volume(condition):
    return synthetic_oct.generate_volume(condition, lines=build_radial_lines(2))


def make_synthetic_scan(identity, condition="normal", eye=Eye.RIGHT):
    return datasets.build_spectralis_opt(
        _generate_volume(condition), identity, eye, lines=build_radial_lines(2)
    )


def spool_dataset(site, dataset, **options):
    """Ingest `dataset` as intake would. Returns the path that its file was moved to."""
    file = datasets.save_dataset(dataset, site.data_directory.incoming / uuid.uuid4().hex)
    header, digest, size = read_header(file), compute_dataset_digest(file), file.stat().st_size
    name = site.data_directory.move_into_storage("spool", file)
    ingest_instance(site, ReceivedInstance(header, name, digest, size, "DEVICE", **options))
    return site.data_directory.get_path(name)


def create_worker(site):
    """Return a worker that starts with the shipped models loaded: loading takes about a second."""
    worker = GradingWorker(site, threads=1)
    worker._graders = _load_default_graders()
    return worker


@functools.cache
def _load_default_graders():
    return Graders({kind: open_default_bundle(kind) for kind in Kind}, threads=1)


def run_queued_jobs(site, worker=None):
    """Run all jobs except deliveries. A report that is not yet due is left to the sweep."""
    worker = worker or create_worker(site)
    for _ in range(20):
        requeue_unfinished_jobs(site)
        jobs = [j for j in site.queue.list_unfinished_jobs() if j.job.task is not JobType.DELIVER]
        if not jobs:
            return
        site.queue.remove_jobs(jobs)
        for queued in sorted(jobs, key=lambda queued: queued.job.priority):
            worker.run_job(queued.job.task, queued.job.subject)
        queued_again = site.queue.list_unfinished_jobs()
        site.queue.remove_jobs([j for j in queued_again if j.job.task is JobType.REPORT])
    raise AssertionError(f"these jobs are queued again in every round: {jobs}")


def copy_bundle_with_threshold(bundle, output_directory, threshold):
    """Return a copy of `bundle` with this `threshold` for AMD and for fluid."""
    from maculink_models.runtime.bundle import amend_bundle

    copy = Bundle.open(shutil.copytree(bundle.path, output_directory))
    thresholds = copy.manifest["thresholds"]
    thresholds |= {name: thresholds[name] | {"probability": threshold} for name in ("amd", "fluid")}
    return amend_bundle(copy, thresholds=thresholds)
