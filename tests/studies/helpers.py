"""Settings and steps that several tests of a study's life cycle share."""

from dataclasses import replace

from pydicom import dcmread

from maculink.db.models.studies import ReportFile, Study
from maculink.db.study_state import lock_study
from maculink.outbox import attempts
from maculink.reports.types import EncodedReportFile, SopReference
from maculink.studies import grades, reports, workflow
from tests.support.factories import generate_uid, load_rows, load_study, make_line_scan

ALERT_CHANNEL = {"alerts": [{"name": "pager", "host": "127.0.0.1", "port": 9}]}
DESTINATION = {
    "destinations": [{"name": "pacs", "host": "127.0.0.1", "port": 9, "ae_title": "PACS"}]
}


def list_spool_files(site):
    return list(site.data_directory.root.glob("spool/*/*"))


def move_to_series(result, series_uid, **metadata):
    source = replace(result.source, series_instance_uid=series_uid, **metadata)
    return replace(result, source=source)


def make_slice(series_uid, line, fluid):
    scan = make_line_scan(fluid=fluid)
    return move_to_series(scan, series_uid, lines=(line,), rows=496, columns=512)


def regrade_instance(site, study_id, index=0, eye=None, **findings):
    """Give one of the study's instances a new grade with these findings. Returns the study."""
    with site.write() as session:
        study = lock_study(session, study_id)
        instance = study.instances[index]
        old, new = instance.grade.result, make_line_scan(eye, **findings)
        new = replace(new, key=old.key, source=new.source if eye else old.source)
        grades.add_grade(session, instance, new, {})
        workflow.update_study_triage(site, session, study, workflow.TriageTrigger.REGRADE)
        workflow.request_report(site, session, study)
    return load_study(site, study_id)


def make_stub_report_file():
    return EncodedReportFile("sr", SopReference("1.2", generate_uid(), generate_uid()), b"SR")


def run_report_jobs(site):
    """Publish every report that is due, with a stub file: rendering is slow and tested apart."""
    for study in load_rows(site, Study) * 2:  # a deferred triage can outdate an earlier study
        if source := reports.prepare_report(site, study.id):
            files = [make_stub_report_file()] if source.content else []
            reports.publish_report(site, source, files, 0)


def list_report_summaries(site, study_id):
    with site.read() as session:
        return [report.summary for report in session.get_one(Study, study_id).reports]


def load_structured_reports(site):
    files = [file for file in load_rows(site, ReportFile) if file.role == "sr"]
    return [dcmread(site.data_directory.get_path(file.file)) for file in files]


def list_predecessor_uids(report):
    return [
        item.ReferencedSOPInstanceUID
        for series in report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
        for item in series.ReferencedSOPSequence
    ]


def deliver_next_report(site):
    attempts.mark_sent(site, attempts.get_next_delivery(site, "pacs"))
