from contextlib import closing

from maculink.backup.manifest import Backup
from maculink.backup.restore import restore_backup
from maculink.config.settings import Config
from maculink.db.models.studies import Decision, Report, Study
from maculink.db.study_state import lock_study
from maculink.domain.worklist import compute_worklist_rank
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.reference_reads import load_reference_reads
from maculink.studies.review import load_review
from tests.golden.released_site import extract_released_site
from tests.studies.helpers import run_report_jobs
from tests.support.factories import load_rows


def test_released_decisions_and_ranks_keep_their_meaning(any_database, tmp_path):
    backup = Backup.find(extract_released_site(tmp_path / "released") / "backups")
    with closing(Site(Config(data_dir=tmp_path / "restored", **any_database))) as site:
        restore_backup(site, backup)
        studies = [s for s in load_rows(site, Study) if s.summary and not s.withdrawn_at]
        for study in studies:
            with site.read() as session:
                review = load_review(session, study)
                reads = load_reference_reads(session, [session.get_one(Study, study.id)])
            assert bool(reads.get(study.id)) == any(eye.decision for eye in review.effective.eyes)
            assert (review.effective.urgency, review.effective.is_verified) == (
                study.urgency,
                False,
            )
            assert max(compute_worklist_rank(review.effective), 1) == max(study.worklist_rank, 1)
            assert study.backfilled or review.is_required == study.is_open

        run_report_jobs(site)
        decided_ids = {decision.study_id for decision in load_rows(site, Decision)}
        report_count = len(load_rows(site, Report))
        for study_id in decided_ids:
            with site.write() as session:
                study = lock_study(session, study_id)
                before = study.urgency, study.is_open
                workflow.update_study_triage(site, session, study, workflow.TriageTrigger.REGRADE)
                workflow.request_report(site, session, study)
                assert (study.urgency, study.is_open) == before
        run_report_jobs(site)
        assert (len(decided_ids), len(load_rows(site, Report))) == (2, report_count)
