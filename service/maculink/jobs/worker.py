"""Runs grading, report and re-grade jobs with the site's active bundles."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from maculink.db.engine import DatabaseUnavailableError
from maculink.grading.graders import Graders
from maculink.grading.model_registry import get_active_versions, load_active_bundles
from maculink.job_types import Job, JobType
from maculink.jobs import grade, report
from maculink.logging_config import describe_error
from maculink.regrade.task import regrade_study
from maculink.site import Site
from maculink.studies import failures

log = logging.getLogger(__name__)


class GradingWorker:
    def __init__(
        self,
        site: Site,
        device: str = "cpu",
        threads: int | None = None,
        request_restart: Callable[[], None] = lambda: None,
    ) -> None:
        """`request_restart` is called when the models fail: a lost GPU needs a new process."""
        self._site, self._device, self._threads = site, device, threads
        self._request_restart = request_restart
        self._load_lock = threading.Lock()
        self._graders: Graders | None = None

    def get_graders(self) -> Graders:
        """Return the cached graders, reloading them if another bundle has been activated."""
        with self._site.read() as session:
            versions = get_active_versions(session)
        with self._load_lock:
            graders = self._graders
            if graders is None or {k: b.version for k, b in graders.bundles.items()} != versions:
                graders = Graders(load_active_bundles(self._site), self._device, self._threads)
                graders.warm_up()
                self._graders = graders
            return graders

    def run_job(self, job_type: JobType, subject: str) -> None:
        """Run one job. Never raises: recovery queues unfinished work again."""
        log_fields = {"task": job_type, "subject": subject}
        try:
            with self._stop_on_model_failure():  # a broken bundle does not count against the job
                graders = self.get_graders()
            try:
                self._dispatch_job(graders, job_type, int(subject))
            except DatabaseUnavailableError, OSError:
                raise
            except Exception as error:
                log.exception("A job failed", extra=log_fields)
                failures.record_job_failure(
                    self._site, Job(job_type, subject), describe_error(error)
                )
                # If the models are broken, every queued job would otherwise fail as well.
                with self._stop_on_model_failure():
                    graders.warm_up()
        except Exception as error:
            log.warning("A job is deferred", extra=log_fields | {"error": describe_error(error)})

    @contextmanager
    def _stop_on_model_failure(self) -> Iterator[None]:
        try:
            yield
        except DatabaseUnavailableError:
            raise
        except Exception:
            log.exception("The models do not run")
            self._graders = None
            self._request_restart()
            raise

    def _dispatch_job(self, graders: Graders, job_type: JobType, subject: int) -> None:
        match job_type:
            case JobType.GRADE:
                grade.run_grade_job(self._site, graders, subject)
            case JobType.REPORT:
                report.run_report_job(self._site, subject)
            case JobType.REGRADE:
                regrade_study(self._site, graders, subject)
