"""The job that builds a study's report.

It works with no transaction open, and commits only if the study still calls for that report. So
it may run twice, or be killed at any point.
"""

import time
from collections.abc import Sequence

from maculink.imaging.pixel_data import read_frames
from maculink.reports.builder import build_report, build_retraction
from maculink.reports.types import EncodedReportFile
from maculink.site import Site
from maculink.studies import grades, reports
from maculink_models.arrays import Heatmaps, Pixels
from maculink_models.errors import MaculinkError


class StoredImages:
    """An `ImageProvider` for the instances of any study. It reads only what a report asks for."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def read_frames(self, key: str, frames: Sequence[int]) -> Pixels:
        with self._site.read() as session:
            file = grades.load_instance(session, int(key)).file
        if not file:
            raise MaculinkError("retention has removed the image")
        return read_frames(self._site.data_directory.get_path(file), frames)

    def read_heatmaps(self, key: str) -> Heatmaps:
        with self._site.read() as session:
            return grades.load_heatmaps(session, grades.load_instance(session, int(key)).grade_id)


def run_report_job(site: Site, study_id: int) -> None:
    """Build, store and queue the study's report or retraction, if one is due."""
    started = time.perf_counter()
    if source := reports.prepare_report(site, study_id):
        files = _build_files(site, source)
        reports.publish_report(site, source, files, time.perf_counter() - started)


def _build_files(site: Site, source: reports.ReportInput) -> Sequence[EncodedReportFile]:
    study, content = source.study, source.content
    if content is None:
        return ()
    if study.withdrawn_at:
        retracted = [reports.get_reference(file) for file in content.earlier_files]
        reason = study.withdrawal_reason or ""
        return build_retraction(study.identity, content.version, retracted, reason)
    reusable = {key: reports.get_reference(file) for key, file in content.reusable_files.items()}
    return build_report(
        study.identity,
        content.result,
        StoredImages(site),
        content.version,
        histories=content.histories,
        reusable=reusable,
    )
