"""The job that grades a new instance, and with a single B-scan the others that wait in its study.

It works with no transaction open, and commits only the grades of instances that still have none.
So it may run twice, or be killed at any point.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from maculink.db.models.studies import Instance
from maculink.dicom.digest import is_file_intact
from maculink.domain.results import GradeStatus, InstanceResult
from maculink.grading.graders import Graders
from maculink.grading.stored_instances import grade_stored_instance
from maculink.site import Site
from maculink.studies import batches
from maculink.studies.grades import find_gradable_instance
from maculink.studies.progress import FirstGrade, record_first_grades

log = logging.getLogger(__name__)

DAMAGED_FILE_REASON = "the stored file is missing or damaged: send it again"

_MAX_BATCH_SECONDS = 0.5
"""After this time a batch is committed, so that alerts and other studies do not wait for it."""
_BATCH_STEP_SIZE = 12
_THREAD_COUNT = 4
"""These overlap decoding with inference. The grader's own pool limits the cores in use."""


def run_grade_job(site: Site, graders: Graders, instance_id: int) -> None:
    """Grade an instance, unless it has a grade or its study is withdrawn.

    Raises:
        OSError: The spool is unavailable. The job must run again later.
    """
    with site.read() as session:
        instance = find_gradable_instance(session, instance_id)
    if instance is None:
        return
    if batches.is_batchable(instance.sop_class_uid, instance.size_bytes):
        grades = _grade_batch(site, graders, instance)
    else:
        grades = [_grade_instance(site, graders, instance)]
    with site.write() as session:
        record_first_grades(site, session, grades)
    for grade in grades:
        fields = {"status": grade.result.status, "seconds": round(grade.seconds, 3)}
        log.info("Graded an instance", extra={"study": instance.study_id} | fields)


def _grade_batch(site: Site, graders: Graders, first: Instance) -> list[FirstGrade]:
    deadline = time.monotonic() + _MAX_BATCH_SECONDS
    grades: list[FirstGrade] = []
    instances = [first]
    with ThreadPoolExecutor(_THREAD_COUNT, "grade") as pool:
        while not grades or time.monotonic() < deadline:
            excluded_ids = [first.id, *(grade.instance_id for grade in grades)]
            with site.read() as session:
                instances += batches.list_batch_instances(
                    session, first.study_id, excluded_ids, _BATCH_STEP_SIZE
                )
            if not instances:
                break
            grades += pool.map(partial(_grade_instance, site, graders), instances)
            instances = []
    return grades


def _grade_instance(site: Site, graders: Graders, instance: Instance) -> FirstGrade:
    result, heatmaps, seconds = grade_stored_instance(site, graders, instance)
    if not is_file_intact(site.data_directory.get_path(instance.file or ""), instance.digest):
        result = InstanceResult(result.key, result.source, GradeStatus.FAILED, DAMAGED_FILE_REASON)
        heatmaps = {}
    if result.status is GradeStatus.FAILED:
        site.data_directory.require_spool()
    return FirstGrade(instance.id, result, heatmaps, seconds, instance.file)
