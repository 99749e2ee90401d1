"""What a re-grade would change. Nothing here writes or sends anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from maculink.db.models.operations import SummaryChange
from maculink.db.models.studies import Study
from maculink.domain.results import GradeStatus, Urgency
from maculink.domain.review import RETAINED_URGENT_CODE
from maculink.grading.graders import Graders
from maculink.grading.stored_instances import grade_stored_instance
from maculink.regrade.staleness import (
    GradingConfiguration,
    list_stale_instances,
    select_stale_studies,
)
from maculink.regrade.task import build_configuration
from maculink.site import Site
from maculink.studies.review import get_latest_decision
from maculink.studies.visit import preview_study_summary


@dataclass(frozen=True)
class DryRunResult:
    study_id: int
    study_instance_uid: str
    change: SummaryChange
    """The machine's results, without the retention of an unreviewed urgent study."""
    clinician_urgency: Urgency | None
    """The urgency of the latest decision, if there is one."""
    is_complete: bool
    """False if an image could not be read again, so that its stored grade was used."""


def list_dry_run_study_ids(site: Site, graders: Graders, limit: int | None) -> Sequence[int]:
    """Return the newest `limit` studies that are out of date for `graders`."""
    with site.read() as session:
        query = select_stale_studies(_build_dry_run_configuration(site, graders))
        return session.scalars(query.limit(limit)).all()


def iter_dry_run_results(
    site: Site, graders: Graders, study_ids: Sequence[int]
) -> Iterator[DryRunResult]:
    """Grade the stale instances of each study with `graders`, and compare with what is stored."""
    configuration = _build_dry_run_configuration(site, graders)
    for study_id in study_ids:
        with site.read() as session:
            stale = list_stale_instances(session, configuration, study_id)
        results = [grade_stored_instance(site, graders, item)[0] for item in stale if item.file]
        replacements = {item.key: item for item in results if item.status is not GradeStatus.FAILED}
        with site.read() as session:
            study = session.get_one(Study, study_id)
            if study.summary is None or study.withdrawn_at:
                continue
            after = preview_study_summary(session, study, site.config.zone, replacements)
            decision = get_latest_decision(session, study)
        before, after = (
            item.remove_reason(RETAINED_URGENT_CODE) for item in (study.summary, after)
        )
        yield DryRunResult(
            study_id,
            study.study_instance_uid,
            SummaryChange(before, after),
            decision.urgency if decision else None,
            is_complete=len(replacements) == len(stale),
        )


def _build_dry_run_configuration(site: Site, graders: Graders) -> GradingConfiguration:
    """Include instances without a file, so that their studies are reported as incomplete."""
    return replace(build_configuration(site, graders), can_retrieve=True)
