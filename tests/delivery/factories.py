"""Inserts reports and alerts directly into a site's outbox, and reads the deliveries back."""

import functools
import io
import uuid
from datetime import timedelta

from pydicom import Dataset, FileMetaDataset, dcmread, uid
from sqlalchemy import select, update

from maculink.db.models import studies
from maculink.db.models.studies import AlertCause, Delivery, Report, ReportFile, Study
from maculink.db.study_state import lock_study, update_study_state
from maculink.db.types import get_utc_now
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye, Urgency
from maculink.domain.summary import StudySummary
from maculink.outbox import enqueue
from maculink_models.types import Measurements
from tests.reports import factories

PATIENT = PatientIdentity("4711", "HEYEX", "Müller^Käthe", "19450302", "F")
DEFAULT_ROLES = ("sr", "summary", "heatmap")
CLASSES_BY_ROLE = {
    "sr": uid.ComprehensiveSRStorage,
    "summary": uid.SecondaryCaptureImageStorage,
    "pdf": uid.EncapsulatedPDFStorage,
    "heatmap": uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    "segmentation": uid.SegmentationStorage,
}


@functools.cache
def _build_sample_study():
    study = factories.StudyBuilder()
    study.add_scan(
        Eye.RIGHT,
        5,
        measurements=Measurements(irf_mm2=0.1),
        wet=(1, 2),
        dry=(1, 2),
        localizer=False,
    )
    return study


@functools.cache
def _build_report_files():
    return {file.role: file.content for file in _build_sample_study().build_report()}


def build_report_contents(roles=DEFAULT_ROLES):
    """Return the files of a real report. Its heatmap has two frames."""
    return tuple(_build_report_files()[role] for role in roles)


def _build_small_dataset(role, study_uid):
    """Return an object of the role's SOP class with little more than its UIDs."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.StudyInstanceUID = CLASSES_BY_ROLE[role], study_uid
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    if role == "heatmap":
        dataset.NumberOfFrames, dataset.PageNumberVector = 2, [1, 2]
        dataset.FrameIncrementPointer = "PageNumberVector"
        dataset.Rows, dataset.Columns, dataset.SamplesPerPixel = 2, 2, 3
        dataset.add_new("PixelData", "OB", bytes(range(24)))
    return dataset


def make_urgent_summary():
    return StudySummary.from_result(_build_sample_study().result)


def add_study(session, study_uid="1.2.3.4", patient=PATIENT):
    session.add(row := studies.Patient())
    session.flush()
    identity = StudyIdentity(study_uid, patient, "20260112", "093000", accession_number="A77")
    study = Study(
        patient_id=row.id,
        study_instance_uid=study_uid,
        identity=identity,
        search_text="",
        visited_at=get_utc_now(),
    )
    session.add(study)
    session.flush()
    return study


def write_report_files(site, study_uid, roles, real=False):
    files = []
    for role in roles:
        if real:
            (content,) = build_report_contents([role])
            dataset = dcmread(io.BytesIO(content))
        else:
            content = _encode_dataset(dataset := _build_small_dataset(role, study_uid))
        name = f"reports/{uuid.uuid4().hex}.dcm"
        site.data_directory.get_path(name).write_bytes(content)
        files.append(
            ReportFile(
                role=role,
                sop_class_uid=dataset.SOPClassUID,
                sop_instance_uid=dataset.SOPInstanceUID,
                series_instance_uid=dataset.SeriesInstanceUID,
                file=name,
            )
        )
    return files


def queue_report(
    site,
    study_uid="1.2.3.4",
    *,
    urgency=Urgency.ROUTINE,
    live=True,
    on_worklist=True,
    real=False,
    roles=DEFAULT_ROLES,
    study_id=None,
    reused_files=(),
    retraction=False,
    summary=None,
):
    """Queue a report of a new study, or the next version for `study_id`. Return the study's id."""
    files = [*write_report_files(site, study_uid, roles, real), *reused_files]
    with site.write() as session:
        study = session.get_one(Study, study_id) if study_id else add_study(session, study_uid)
        study.is_open = on_worklist
        report = Report(
            study_id=study.id,
            version=len(study.reports) + 1,
            summary=summary or StudySummary(urgency, "As given."),
            instance_count=1,
            files=files,
            retraction=retraction,
        )
        session.add(report)
        session.flush()
        enqueue.enqueue_report(site, session, study, report, live)
        update_study_state(session, study)
        return study.id


def queue_alert(site, cause=AlertCause.URGENT, summary=None, patient=PATIENT, study_id=None):
    with site.write() as session:
        study = (
            session.get_one(Study, study_id) if study_id else add_study(session, patient=patient)
        )
        enqueue.enqueue_alert(site, session, study, cause, summary or make_urgent_summary())
        update_study_state(session, study)
        return study.id


def cancel_deliveries(site, study_id):
    with site.write() as session:
        enqueue.cancel_unsent_deliveries(
            session, lock_study(session, study_id), include_alerts=True
        )


def list_deliveries(site):
    with site.read() as session:
        return session.scalars(select(Delivery).order_by(Delivery.id)).all()


def get_single_delivery(site):
    (row,) = list_deliveries(site)
    return row


def list_delivery_states(site):
    return [row.state for row in list_deliveries(site)]


def get_study_state(site, study_id):
    with site.read() as session:
        return session.get_one(Study, study_id).state


def advance_retry_times(site):
    """Make every pending delivery due now."""
    with site.write() as session:
        session.execute(
            update(Delivery).values(next_attempt_at=get_utc_now() - timedelta(seconds=1))
        )


def _encode_dataset(dataset):
    dataset.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()
